"""Truncates an on-device environment's episodes when `--restart_steps` says so."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from qiln.envs.base import DeviceEnv
from qiln.envs.restarts import relative_length
from qiln.types import Array, PyTree, TimeStep


class RestartingState(NamedTuple):
    episode: PyTree  # An `EpisodeState`.
    number: Array  # int32 []: how many episodes came before.


class Restarting(DeviceEnv):
    """Wraps a `JaxEnvAdapter`, which starts a new episode once its state says `last`."""

    def __init__(self, env: DeviceEnv, restart_steps: int) -> None:
        self.spec, self.suite = env.spec, env.suite
        self._env, self._restart_steps = env, restart_steps

    def reset(self, key: Array) -> tuple[RestartingState, TimeStep]:
        episode, timestep = self._env.reset(key)
        return RestartingState(episode, jnp.int32(0)), timestep

    def step(self, state: PyTree, action: Array, key: Array) -> tuple[RestartingState, TimeStep]:
        episode, timestep = self._env.step(state.episode, action, key)
        number = state.number + timestep.first
        # Dividing the steps cannot overflow, as multiplying the length could.
        last = timestep.last | (episode.steps // self._restart_steps >= relative_length(number))
        return RestartingState(episode._replace(last=last), number), timestep._replace(last=last)

    def render(self, state: PyTree) -> NDArray[np.uint8]:
        return self._env.render(state.episode)

    def with_restarts(self, restart_steps: int) -> DeviceEnv:
        return Restarting(self._env, restart_steps)
