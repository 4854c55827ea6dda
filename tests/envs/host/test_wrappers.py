import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from qiln.envs.checker import check_environment
from qiln.envs.settings import EnvSettings
from qiln.envs.sources import open_source
from qiln.errors import UsageError
from tests.support.user_envs import Steady


def check(env):
    settings = EnvSettings(env=env, num_envs=2)
    return check_environment(open_source(settings), settings)


def task():
    return Steady(limit=4, pay=25.0)


def normalized():
    return wrappers.NormalizeReward(task())


class TwoStepsAtOnce(gymnasium.Wrapper):
    def step(self, action):
        reward = self.env.step(action)[1]
        observation, more, *rest = self.env.step(action)
        return observation, reward + more, *rest


class Bonus(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward + 50 * (terminated or truncated), terminated, truncated, info


class Facade(Steady):
    """Plays an environment that it holds, and that refers back to it."""

    def __init__(self, make, rebuilds=False):
        super().__init__()
        self.make, self.rebuilds, self.inner = make, rebuilds, make()

    def reset(self, *, seed=None, options=None):
        self.inner = self.make() if self.rebuilds else self.inner
        self.inner.unwrapped.holder = self
        return self.inner.reset(seed=seed)

    def step(self, action):
        return self.inner.step(action)


class OwnNormalizer(wrappers.NormalizeReward):
    pass


@pytest.mark.parametrize(
    "env",
    [
        normalized,
        normalized(),
        lambda: OwnNormalizer(task()),
        lambda: wrappers.TransformReward(normalized(), lambda reward: np.clip(reward, -10, 10)),
        lambda: TwoStepsAtOnce(normalized()),
        lambda: wrappers.ClipReward(normalized(), -1, 1),
        lambda: wrappers.TransformReward(normalized(), np.float32),
        lambda: Facade(normalized),
        lambda: Facade(normalized, rebuilds=True),
        lambda: wrappers.NormalizeReward(Facade(normalized)),
        lambda: SyncVectorEnv([lambda: Facade(normalized, rebuilds=True), task]),
        lambda: wrappers.NormalizeReward(wrappers.TransformReward(Steady(4), lambda x: 25 * x)),
        lambda: SyncVectorEnv([normalized] * 2),
        lambda: wrappers.vector.NormalizeReward(SyncVectorEnv([task] * 2)),
        lambda: wrappers.vector.NormalizeReward(SyncVectorEnv([normalized] * 2)),
    ],
)
def test_rewards_come_from_beneath_a_normalizer(env):
    assert set(check(env).returns) == {100}


@pytest.mark.parametrize(
    ("env", "wrapper"),
    [
        (lambda: wrappers.TransformReward(normalized(), np.negative), "NormalizeReward"),
        (lambda: wrappers.TransformReward(normalized(), lambda x: x / 2), "NormalizeReward"),
        (lambda: wrappers.TransformReward(normalized(), lambda x: x - 0.01), "NormalizeReward"),
        (lambda: Bonus(normalized()), "NormalizeReward"),
        (lambda: wrappers.NormalizeReward(Bonus(normalized())), "NormalizeReward"),
        (lambda: SyncVectorEnv([lambda: Bonus(Facade(normalized))] * 2), "NormalizeReward"),
        (lambda: Facade(lambda: wrappers.NormalizeObservation(task())), "NormalizeObservation"),
        (lambda: wrappers.NormalizeObservation(task()), "NormalizeObservation"),
        (
            lambda: SyncVectorEnv([lambda: wrappers.NormalizeObservation(task())] * 2),
            "NormalizeObs",
        ),
        (lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([task] * 2)), "NormalizeObs"),
        pytest.param(
            lambda: AsyncVectorEnv([normalized], context="spawn"),
            "NormalizeReward",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_a_normalizer_that_cannot_be_undone_is_refused(env, wrapper):
    with pytest.raises(UsageError, match=f"{wrapper}.* Drop"):
        check(env)


def test_frozen_statistics_scale_alike_everywhere_and_are_allowed():
    def frozen():
        env = wrappers.NormalizeObservation(task())
        env.update_running_mean = False
        return env

    assert check(frozen).mean_return == 100
