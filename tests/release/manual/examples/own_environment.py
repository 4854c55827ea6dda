"""An environment of your own, written in JAX so that it runs inside the compiled loop.

python examples/own_environment.py
qiln train --env=examples.own_environment:Catch --env_kwargs='{"columns": 7}'
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from gymnasium import spaces

import qiln


class Board(NamedTuple):
    ball_row: int
    ball_column: int
    paddle: int


class Catch(qiln.JaxEnv):
    """A ball falls, and a paddle moves under it. A catch pays 1, and a miss costs 1."""

    action_space = spaces.Discrete(3, start=-1)  # Left, stay, right.

    def __init__(self, rows=8, columns=5):
        self.rows, self.columns = rows, columns
        self.observation_space = spaces.MultiDiscrete([rows, columns, columns])

    def reset(self, key):
        board = Board(0, jax.random.randint(key, (), 0, self.columns), self.columns // 2)
        return board, jnp.array(board)

    def step(self, board, action, key):
        board = board._replace(ball_row=board.ball_row + 1, paddle=board.paddle + action)
        landed = board.ball_row == self.rows - 1
        reward = landed * jnp.where(board.paddle == board.ball_column, 1.0, -1.0)
        return board, jnp.array(board), reward, landed, False

    def action_mask(self, board):
        return jnp.array([board.paddle > 0, True, board.paddle < self.columns - 1])


def main(**changes):
    config = qiln.Config(env=Catch, discount=0.9, total_steps=20_000, epsilon_steps=5_000)
    policy = qiln.train(config.replace(**changes)).policy
    move = policy.act([5, 4, 2], mask=[True, True, True])
    print(f"With the ball about to land two columns to the right, the paddle moves by {move}.")


if __name__ == "__main__":
    main()
