"""A task's reward units must not matter."""

import numpy as np
import pytest

import qiln
from qiln.envs.device.classic import CartPole
from tests.support.runs import train
from tests.support.training import assert_same_run, train_until_killed


class RichCartPole(CartPole):
    def step(self, state, action, key):
        state, observation, reward, terminated, truncated = super().step(state, action, key)
        return state, observation, 1_000 * reward, terminated, truncated


@pytest.mark.learning
@pytest.mark.parametrize("agent", ["dqn", "c51"])
def test_cartpole_is_learned_when_every_reward_is_times_a_thousand(tmp_path, agent):
    config = qiln.Config(env=RichCartPole, agent=agent, num_devices=1, run_dir=tmp_path)
    assert qiln.train(config).score >= 450 * 1_000


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"num_devices": 2},
        pytest.param({"num_seeds": 2, "target_step_size": 0.5}, marks=pytest.mark.thorough),
    ],
)
def test_moving_scales_are_saved_resumed_and_inherited(tmp_path, layout):
    flags = {"env": RichCartPole, "agent": "c51", "checkpoint_every": 100, **layout}
    whole = train(tmp_path / "whole", **flags).seeds[0]
    train_until_killed(tmp_path / "split", 200, **flags)
    assert_same_run(train(tmp_path / "split", **flags).seeds[0].run_dir, whole.run_dir)
    last = whole.metrics[-1]
    assert last["learner/reward_scale"] == 2**-10 and last["learner/v_max"] > 3_000

    values = whole.policy.q_values([0] * 4)
    assert np.abs(values).min() > 10  # They are in the task's units.
    heir = train(tmp_path / "heir", init_from=whole.run_dir, total_steps=8, **flags)
    np.testing.assert_array_equal(heir.policy.q_values([0] * 4), values)


@pytest.mark.slow
def test_a_policy_survives_fine_tuning_on_rewards_in_other_units(tmp_path):
    source = train(tmp_path / "source", env=RichCartPole)
    heir = train(tmp_path / "heir", init_from=source.run_dir, total_steps=44)
    assert heir.metrics[-1]["learner/reward_scale"] == 1
    before, after = (x.policy.q_values([0] * 4) for x in (source, heir))
    np.testing.assert_allclose(after, before / 1_024, atol=0.05)
