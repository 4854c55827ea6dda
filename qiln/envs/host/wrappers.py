"""What qiln reads from the wrappers around a Gymnasium environment.

`NormalizeReward` and `NormalizeObservation` keep running statistics, which differ in each instance
and which no checkpoint holds. They are known by their attributes, so copies of them count too.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from qiln.envs.base import as_time_limit

_LIMIT = "_max_episode_steps"  # `TimeLimit` shows its limit in `spec` only if the env has one.
REWARD_STATISTICS, _OBSERVATION_STATISTICS = "return_rms", "obs_rms"
_UPDATES = "update_running_mean"
_ENVIRONMENTS = (gymnasium.Env, VectorEnv)


def declared_time_limit(env: Any) -> int | None:
    if limits := _attributes(env, _LIMIT):
        return as_time_limit(max(steps or 0 for steps in limits))
    return as_time_limit(getattr(env.spec, "max_episode_steps", None))


def normalizer_fault(env: Any) -> str | None:
    """Says which wrapper to drop, if one keeps statistics that qiln cannot do without."""
    vector = env.unwrapped if isinstance(env, VectorEnv) else None
    is_remote = isinstance(vector, AsyncVectorEnv)
    if is_remote and _attributes(vector, REWARD_STATISTICS):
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


def layers(env: Any) -> Iterator[Any]:
    """Yields the wrappers, from the outermost in."""
    while isinstance(env, (gymnasium.Wrapper, VectorWrapper)):
        yield env
        env = env.env


def held_environments(env: Any) -> Iterator[Any]:
    """Yields the attributes that are environments, and the members of collections of them."""
    for value in getattr(env, "__dict__", {}).values():
        if isinstance(value, _ENVIRONMENTS):
            yield value
        elif isinstance(value, (list, tuple, dict)):
            members = value.values() if isinstance(value, dict) else value
            # A long list of other things is left at its first member.
            yield from itertools.takewhile(lambda x: isinstance(x, _ENVIRONMENTS), members)


def _holders(env: Any, name: str) -> list[Any]:
    """The wrappers in this process that have the attribute `name`, also in held environments."""
    found, waiting, seen = list[Any](), [env], set[int]()
    while waiting:
        one = waiting.pop()
        found += [layer for layer in layers(one) if name in vars(layer)]
        if id(one.unwrapped) not in seen:
            seen.add(id(one.unwrapped))
            waiting += held_environments(one.unwrapped)
    return found


def _attributes(env: Any, name: str) -> list[Any]:
    """An attribute of an environment or of its wrappers, or that of each member of a vector."""
    if not isinstance(env, VectorEnv):
        return [env.get_wrapper_attr(name)] if env.has_wrapper_attr(name) else []
    vector = env.unwrapped
    if not isinstance(vector, SyncVectorEnv | AsyncVectorEnv):
        return []
    return list(vector.call(name)) if all(vector.call("has_wrapper_attr", name)) else []
