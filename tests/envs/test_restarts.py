import contextlib

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qiln.envs.endings import may_be_endless, random_episode_steps
from qiln.envs.restarts import relative_length
from qiln.envs.settings import EnvSettings
from qiln.envs.sources import open_source
from tests.support.endless_envs import Drift, DriftOnDevice
from tests.support.host_envs import advance, assert_same, newest

LENGTHS = [3, 3, 6, 3, 3, 6, 12, 3]
STEPS = sum(LENGTHS) + len(LENGTHS) - 1  # Each reset is a step of its own.


def vector(num_envs):
    return gymnasium.vector.SyncVectorEnv([Drift] * num_envs)


def source_of(env, **settings):
    return open_source(EnvSettings(env=env, num_envs=2, **settings))


def restarting(env, **settings):
    source = source_of(env, **settings).with_restarts(3)
    return contextlib.closing(source.open(range(2), 0, "training"))


def assert_truncated_on_schedule(steps):
    ends = np.flatnonzero(steps.last)
    assert steps.observation["observation"][ends, 0].tolist() == LENGTHS
    assert np.flatnonzero(steps.first).tolist() == (ends[:-1] + 1).tolist()
    assert (steps.discount == 1).all()


def test_lengths_follow_lubys_sequence():
    expected = [1]
    for power in range(1, 11):
        expected = [*expected, *expected, 2**power]
    assert [relative_length(episode) for episode in range(len(expected))] == expected
    assert relative_length(np.arange(len(expected), dtype=np.int32)).tolist() == expected


@pytest.mark.parametrize(("env", "num_workers"), [(Drift, 0), (Drift, 1), (vector, 0)])
def test_host_episodes_are_truncated(env, num_workers):
    with restarting(env, num_workers=num_workers) as envs:
        envs.reset()
        steps = advance(envs, np.ones((STEPS, 2), int))
    assert_truncated_on_schedule(jax.tree.map(lambda x: x[:, 1], steps))


def test_device_episodes_are_truncated():
    env = source_of(DriftOnDevice).with_restarts(3)
    keys = jax.random.split(jax.random.key(0), STEPS)
    _, steps = jax.lax.scan(
        lambda state, key: env.step(state, jnp.ones(1, int), key), env.reset(keys[0])[0], keys
    )
    assert_truncated_on_schedule(jax.device_get(steps))


@pytest.mark.parametrize("env", [Drift, vector])
@pytest.mark.parametrize("stop", [2, 3, 4, 12, 14])  # Before, at and after a restart.
def test_restarts_resume_exactly(env, stop):
    actions = np.random.default_rng(0).integers(2, size=(STEPS, 2))
    with restarting(env) as envs:
        envs.reset()
        before, snapshot = newest(advance(envs, actions[:stop])), envs.snapshot()
        expected = advance(envs, actions[stop:])
    with restarting(env) as envs:
        assert not envs.restore(snapshot, before).any()
        assert_same(advance(envs, actions[stop:]), expected)


@pytest.mark.parametrize(
    ("env", "limit"),
    [
        ("CartPole-v1", 500),
        ("jax/CartPole-v1", 500),
        (lambda: gymnasium.wrappers.TimeLimit(Drift(), 25_000), 25_000),
        (lambda: gymnasium.make_vec("CartPole-v1", 2, "sync", max_episode_steps=70), 70),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), 500),
        (lambda: gymnasium.wrappers.TimeLimit(Drift(), 2**62), None),
        (Drift, None),
        (vector, None),
        (DriftOnDevice, None),
    ],
)
def test_declared_time_limits_are_read(env, limit):
    source = source_of(env)
    assert (source.time_limit, may_be_endless(source)) == (limit, limit is None)


@pytest.mark.parametrize("env", [Drift, DriftOnDevice])
def test_an_undeclared_limit_is_found_however_slow_the_environment(env, monkeypatch):
    monkeypatch.setattr("qiln.envs.endings._QUICK_SECONDS", -1)
    source = source_of(env, env_kwargs={"limit": 8_760})
    assert random_episode_steps(source, 8_760) == 8_760
    assert random_episode_steps(source, 2_000) == 0


def test_a_quick_environment_is_played_beyond_the_run():
    assert random_episode_steps(source_of(DriftOnDevice, env_kwargs={"limit": 25_000}), 0) == 25_000
