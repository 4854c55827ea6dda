"""What qiln reads from the wrappers around a Gymnasium environment."""

from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from qiln.envs.base import as_time_limit

_LIMIT = "_max_episode_steps"  # `TimeLimit` shows its limit in `spec` only if the env has one.


def declared_time_limit(env: Any) -> int | None:
    if isinstance(env, VectorEnv):
        vector = env.unwrapped
        has_members = isinstance(vector, SyncVectorEnv | AsyncVectorEnv)
        if has_members and all(vector.call("has_wrapper_attr", _LIMIT)):
            return as_time_limit(max(steps or 0 for steps in vector.call(_LIMIT)))
    elif env.has_wrapper_attr(_LIMIT):
        return as_time_limit(env.get_wrapper_attr(_LIMIT))
    return as_time_limit(getattr(env.spec, "max_episode_steps", None))
