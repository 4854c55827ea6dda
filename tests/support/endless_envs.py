"""Tasks without a declared time limit."""

import sys

import cloudpickle
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import qiln

# pgx installs a package called `tests`, which a worker would find in place of this one.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Drift(gymnasium.Env):
    """Shows [steps so far, a random walk that the action pushes], and costs 2 a step.

    It ends after `limit` steps, and with `falls` at the first action 0.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, limit=-1, falls=False):
        self.limit, self.falls = limit, falls

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.zeros(2, np.float32)
        return self.state, {}

    def step(self, action):
        self.state += 1, action - self.np_random.random()
        return self.state, -2.0, self.falls and not action, self.state[0] == self.limit, {}


class DriftOnDevice(qiln.JaxEnv):
    observation_space, action_space = Drift.observation_space, Drift.action_space

    def __init__(self, limit=-1, falls=False):
        self.limit, self.falls = limit, falls

    def reset(self, key):
        return jnp.zeros(2), jnp.zeros(2)

    def step(self, state, action, key):
        state += jnp.stack([1, action - jax.random.uniform(key)])
        return state, state, -2.0, self.falls & (action == 0), state[0] == self.limit


class Lock(Drift):
    """Ends after 40 actions 1 in a row, which random play never takes."""

    def reset(self, *, seed=None, options=None):
        self.streak = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.streak = (self.streak + 1) * int(action)
        observation, reward, *_ = super().step(action)
        return observation, reward, self.streak == 40, False, {}
