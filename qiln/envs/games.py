"""The rules by which a game with turns becomes one stream of time steps.

A step shows the observation of the player to move, and the reward of the player who just moved.
In a zero-sum game its discount is -1 where the turn has passed, so that the next value counts
against the mover. The learner needs to know no more than that.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.errors import UsageError
from qiln.types import Game, Spec, TimeStep

TURN_PASSES = "qiln/turn_passes"  # The key of a host game's `info` that signs the discount.
KINDS = "qiln trains zero-sum games of two players, and games whose players share every reward."
_ROUNDING = 1e-5  # The share of a reward by which the players' rewards may fail to match.


def breaks_rules(game: Game, rewards: Any, xp: Any) -> Any:
    """Whether one step's rewards `[players]` do not fit the kind of game. NaN is left to others."""
    gap = abs(rewards.sum()) if game == "zero_sum" else rewards.max() - rewards.min()
    return gap > _ROUNDING * xp.abs(rewards).max()


def refuse_many_opponents(game: Game, players: int) -> None:
    if game == "zero_sum" and players != 2:
        raise UsageError(f"The game has {players} players who do not cooperate. {KINDS}")


def refuse_logs(spec: Spec, subject: str) -> None:
    if spec.game == "zero_sum":
        raise UsageError(
            f"{subject} does not work with a zero-sum game, since logs do not say whose turn it is."
        )


def outcomes(steps: TimeStep) -> NDArray[np.float64]:
    """Reads the time steps `[time]` of one zero-sum game after another.

    Returns:
        The first player's return `[games]` in each finished game.
    """
    returns, ahead, is_finished = [], 0.0, False
    for t in reversed(range(len(steps.reward))):
        if steps.last[t]:
            ahead, is_finished = 0.0, True
        if not steps.first[t]:
            ahead = float(steps.reward[t]) + float(steps.discount[t]) * ahead
        elif is_finished:
            returns.append(ahead)
    return np.array(returns[::-1])
