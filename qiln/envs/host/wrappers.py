"""What qiln reads from the wrappers around a Gymnasium environment.

`NormalizeReward` and `NormalizeObservation` keep running statistics, which differ in each instance
and which no checkpoint holds. They are known by their attributes, so copies of them count too.
"""

from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from qiln.envs.base import as_time_limit
from qiln.errors import UsageError

_LIMIT = "_max_episode_steps"  # `TimeLimit` shows its limit in `spec` only if the env has one.
_REWARD_STATISTICS, _OBSERVATION_STATISTICS = "return_rms", "obs_rms"
_UPDATES = "update_running_mean"


def declared_time_limit(env: Any) -> int | None:
    if limits := _attributes(env, _LIMIT):
        return as_time_limit(max(steps or 0 for steps in limits))
    return as_time_limit(getattr(env.spec, "max_episode_steps", None))


def normalizer_fault(env: Any) -> str | None:
    """Says which wrapper to drop, if one keeps statistics that qiln cannot do without."""
    vector = env.unwrapped if isinstance(env, VectorEnv) else None
    is_remote = isinstance(vector, AsyncVectorEnv)
    if is_remote and _attributes(vector, _REWARD_STATISTICS):
        return (
            "The members of the AsyncVectorEnv use NormalizeReward, which hides the task's own "
            "rewards. Drop that wrapper: qiln scales rewards for the learner by itself."
        )
    is_moving = any(getattr(x, _UPDATES, True) for x in _holders(env, _OBSERVATION_STATISTICS))
    if is_remote and _attributes(vector, _OBSERVATION_STATISTICS):
        is_moving |= any(_attributes(vector, _UPDATES) or [True])
    if is_moving:
        return (
            "The environment uses NormalizeObservation, whose running statistics are not saved, so "
            "evaluation and the saved policy would see other numbers than training did. Drop that "
            "wrapper, and any clipping of its output: qiln normalizes observations by itself."
        )
    return None


class TaskRewards:
    """Reads rewards from beneath `NormalizeReward`, and so before any clipping of its output."""

    def __init__(self, taps: list["_Tap"]) -> None:
        self._taps = taps

    @classmethod
    def of(cls, env: Any) -> "TaskRewards | None":
        """Returns None unless the environment, or each member of a vector, normalizes rewards."""
        taps = [_tap(member) for member in _local_members(env)]
        if not (taps and all(taps)):
            taps = [_tap(env)]
        return cls([tap for tap in taps if tap]) if all(taps) else None

    def behind(self, given: Any) -> Any:
        """The rewards `[envs]` since the last call or reset. The wrappers made them `given`."""
        rewards = np.hstack([tap.take() for tap in self._taps])
        if (np.abs(np.sign(rewards) - np.sign(np.ravel(given))) > 0).any():
            raise UsageError(
                "A wrapper around NormalizeReward changes the sign of a reward, so the task's own "
                "reward is unclear. Drop NormalizeReward: qiln scales rewards by itself."
            )
        return rewards


class _Tap:
    """Sums the rewards that pass, since a wrapper further out may repeat an action."""

    env: Any
    _total: Any = 0.0

    def take(self) -> Any:
        total, self._total = self._total, 0.0
        return total

    def reset(self, **kwargs: Any) -> Any:
        self._total = 0.0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._total = self._total + np.ravel(result[1])
        return result


class _SingleTap(_Tap, gymnasium.Wrapper):
    pass


class _VectorTap(_Tap, VectorWrapper):
    pass


def _tap(env: Any) -> _Tap | None:
    """Puts a tap beneath the innermost `NormalizeReward`. It changes nothing that passes."""
    normalizers = [layer for layer in _layers(env) if _REWARD_STATISTICS in vars(layer)]
    if not normalizers:
        return None
    inner = normalizers[-1].env
    if isinstance(inner, _Tap):
        return inner
    tap = _VectorTap(inner) if isinstance(inner, VectorEnv) else _SingleTap(inner)
    normalizers[-1].env = tap
    return tap


def _layers(env: Any) -> Iterator[Any]:
    """Yields the wrappers, from the outermost in."""
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield env
        env = env.env


def _local_members(env: Any) -> list[Any]:
    return list(env.unwrapped.envs) if isinstance(env.unwrapped, SyncVectorEnv) else []


def _holders(env: Any, name: str) -> list[Any]:
    """The wrappers in this process that have the attribute `name`."""
    return [x for one in (env, *_local_members(env)) for x in _layers(one) if name in vars(x)]


def _attributes(env: Any, name: str) -> list[Any]:
    """An attribute of an environment or of its wrappers, or that of each member of a vector."""
    if not isinstance(env, VectorEnv):
        return [env.get_wrapper_attr(name)] if env.has_wrapper_attr(name) else []
    vector = env.unwrapped
    if not isinstance(vector, SyncVectorEnv | AsyncVectorEnv):
        return []
    return list(vector.call(name)) if all(vector.call("has_wrapper_attr", name)) else []
