"""The first steps of a random play, which show whether a host environment repeats itself."""

import hashlib
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from qiln.envs.base import HostEnvs
from qiln.types import TimeStep

# Steps in which a sensor stands still say little, so an opening is measured by its changes.
CHANGES = 50


class Opening:
    """What one environment did from its `start` on."""

    def __init__(self, start: TimeStep) -> None:
        self._actions: list[NDArray[np.int32]] = []
        self._steps = [_step_digest(start)]
        self._view, self._changes = _digest((start.observation, start.mask)), 0
        self._rewards: set[bytes] = set()

    @property
    def is_long_enough(self) -> bool:
        return self._changes >= CHANGES

    @property
    def has_varied(self) -> bool:
        """If not, a repeat proves nothing. Endings do not count, as a time limit may make them."""
        return self._changes > 0 or len(self._rewards) > 1

    def add(self, actions: NDArray[np.int32], step: TimeStep) -> None:
        self._actions.append(actions)
        self._steps.append(_step_digest(step))
        before, self._view = self._view, _digest((step.observation, step.mask))
        self._changes += self._view != before
        if not step.first[0]:
            self._rewards.add(_digest(step.reward))

    def repeats_on(self, envs: HostEnvs) -> bool:
        """Plays the opening again, up to the first step that differs."""
        if _step_digest(envs.reset()) != self._steps[0]:
            return False
        for actions, expected in zip(self._actions, self._steps[1:], strict=True):
            envs.send(actions)
            if _step_digest(envs.receive()) != expected:
                return False
        return True


def _step_digest(step: TimeStep) -> bytes:
    return _digest(step._replace(info=None))  # Info may hold clock times, and is not learned from.


def _digest(arrays: Any) -> bytes:
    return hashlib.sha256(b"".join(x.tobytes() for x in jax.tree.leaves(arrays))).digest()
