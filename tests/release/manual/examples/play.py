"""Play tic-tac-toe or Connect Four against a trained policy, in the terminal.

qiln train --flagfile=tic_tac_toe --run_dir=runs/tic_tac_toe
python examples/play.py tic_tac_toe runs/tic_tac_toe --second
"""

import argparse

import jax
import numpy as np
import pgx

import qiln


def draw(yours, theirs, is_numbered):
    """Your stones are X. An empty cell shows its move if each cell is a move, or else a dot."""
    empty = np.arange(1, yours.size + 1).reshape(yours.shape).astype(str) if is_numbered else "."
    for row in np.where(yours, "X", np.where(theirs, "O", empty)):
        print(*row)
    if not is_numbered:
        print(*range(1, yours.shape[1] + 1))


def ask(mask):
    moves = [str(move + 1) for move in np.flatnonzero(mask)]
    while (answer := input("Your move: ").strip()) not in moves:
        print(f"Choose one of {', '.join(moves)}.")
    return int(answer) - 1


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("game", choices=["tic_tac_toe", "connect_four"])
    parser.add_argument("run_dir", help="a run that was trained on pgx's version of the game")
    parser.add_argument("--checkpoint", default="latest", help="or best, or a step")
    parser.add_argument("--second", action="store_true", help="let the policy move first")
    options = parser.parse_args(arguments)

    env, policy = pgx.make(options.game), qiln.load_policy(options.run_dir, options.checkpoint)
    state, step = jax.jit(env.init)(jax.random.key(0)), jax.jit(env.step)
    policy.q_values(state.observation)  # Refuses another game's policy before the first move.
    you = (int(state.current_player) + options.second) % 2
    while True:
        # An observation has a plane for the player to move, and then one for the other.
        planes, is_your_turn = np.moveaxis(state.observation, -1, 0), state.current_player == you
        if is_your_turn or state.terminated:
            draw(*(planes if is_your_turn else planes[::-1]), options.game == "tic_tac_toe")
        if state.terminated:
            break
        if is_your_turn:
            move = ask(state.legal_action_mask)
        else:
            move = policy.act(state.observation, state.legal_action_mask)
            value = policy.q_values(state.observation)[move]
            print(f"The policy plays {move + 1}, and values that at {value:+.2f}.")
        state = step(state, move)
    print({1: "You win.", 0: "It is a draw.", -1: "You lose."}[int(state.rewards[you])])


if __name__ == "__main__":
    try:
        main()
    except (EOFError, KeyboardInterrupt):
        print("\nThe game is abandoned.")
    except qiln.UsageError as error:
        raise SystemExit(error) from None
