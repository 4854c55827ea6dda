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
