"""What the checker checks stays checked: in training and evaluation, on the host and the device."""

import functools

import gymnasium
import numpy as np
import pytest

import qiln
from tests.support.fixed_policies import fixed
from tests.support.host_envs import Faulty, Masked, advance, opened
from tests.support.runs import train
from tests.support.training import checkpoint_steps
from tests.support.wayward_envs import Growing, Late, LateOnDevice

ENVS = "tests.support.wayward_envs:"
CAUSES = {
    "nan": "observation was not finite",
    "category": "outside its Discrete",
    "overflow": "300.* outside its space of uint8|300 in a byte",
    "negative": "outside its space",
    "fraction": "outside its space",
    "empty_mask": "mask .*allow.* nothing",
    "additive_mask": "(?s)mask .*True.* means allowed",
}


@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize("env", [Late, LateOnDevice])
def test_evaluation_names_the_fault(env, fault):
    with pytest.raises(qiln.RunError, match=CAUSES[fault]):
        fixed(env, env_kwargs={"fault": fault}, eval_episodes=2, eval_max_steps=9).play()


def test_a_fault_after_the_last_step_that_counts_is_no_error():
    episodes = fixed(Late, env_kwargs={"fault": "nan"}, eval_episodes=2, eval_max_steps=5).play()
    assert episodes.returns.tolist() == [5, 5]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "fault"),
    [
        pytest.param("Late", "category", marks=pytest.mark.thorough),
        ("LateOnDevice", "empty_mask"),
        pytest.param("Late", "overflow", marks=pytest.mark.thorough),
        pytest.param("LateOnDevice", "overflow", marks=pytest.mark.thorough),
        pytest.param("LateOnDevice", "category", marks=pytest.mark.thorough),
    ],
)
def test_training_names_the_fault(env, fault, tmp_path):
    flags = {"env_kwargs": {"fault": fault, "after": 1_010}, "num_envs": 1, "warmup_steps": 200}
    with pytest.raises(qiln.RunError, match=CAUSES[fault]):
        train(tmp_path, env=ENVS + env, total_steps=1_100, restart_steps=0, **flags)
    assert checkpoint_steps(tmp_path) == ([1_011] if env == "Late" else [])


@pytest.mark.parametrize("fault", CAUSES)
def test_a_wrong_host_step_never_reaches_the_learner(fault):
    with opened(Late, env_kwargs={"fault": fault, "after": 1}) as envs:
        envs.reset()
        advance(envs, [[0, 0]])
        with pytest.raises(qiln.RunError, match=CAUSES[fault]):
            advance(envs, [[0, 0]])
        assert envs.snapshot()["lengths"].tolist() == [2, 2]


def test_outside_training_an_error_shows_no_number_of_a_stream():
    with opened(lambda: Faulty("raise"), range(100_000, 100_001), purpose="evaluation") as envs:
        envs.reset()
        with pytest.raises(qiln.RunError, match="Environment 0 failed"):
            advance(envs, [[0]])


@pytest.mark.slow
def test_a_value_far_outside_its_box_warns_once_in_training_and_in_evaluation(tmp_path, caplog):
    flags = {"env_kwargs": {"fault": "outside", "after": 1_010}, "num_envs": 1, "restart_steps": 0}
    train(tmp_path, env=ENVS + "LateOnDevice", total_steps=1_300, eval_max_steps=1_020, **flags)
    warnings = [text.partition(",")[0] for text in caplog.messages if "far outside" in text]
    assert warnings == ["At step 1", "In evaluation"]


@pytest.mark.parametrize("fault", ["overflow", "additive_mask"])
def test_the_checker_finds_them_on_the_device_too(fault, tmp_path):
    with pytest.raises(qiln.UsageError, match=CAUSES[fault]):
        train(tmp_path, env=ENVS + "LateOnDevice", env_kwargs={"fault": fault})


def in_vector(fault):
    return gymnasium.vector.SyncVectorEnv([functools.partial(Late, fault)] * 2)


@pytest.mark.parametrize("env", [Late, in_vector])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("late_mask", "mask from `reset` as well"),
        ("additive_mask", "True or 1 means allowed"),
        ("more_actions", "action_space .*has changed"),
    ],
)
def test_masks_and_spaces_that_change_are_named(env, fault, cause, tmp_path):
    with pytest.raises(qiln.UsageError, match=cause):
        train(tmp_path, env=env, env_kwargs={"fault": fault}, num_envs=2)


def test_a_mask_that_the_observation_space_does_not_list_is_refused():
    def make():
        env = Masked("observation")
        env.observation_space = gymnasium.spaces.Dict(steps=env.observation_space["steps"])
        return env

    with opened(make) as envs, pytest.raises(qiln.RunError, match="'action_mask' that its space"):
        envs.reset()


@pytest.mark.parametrize("mask", [[0, -np.inf, 0], [0, -1e9, 0], [0.5, 0.5, 0], [1, np.nan, 0]])
def test_a_policy_refuses_numbers_that_are_not_flags(mask):
    with pytest.raises(qiln.UsageError, match="True or 1 means allowed"):
        fixed(Masked).policy().act(0, mask=mask)


def test_spaces_are_read_after_the_first_reset():
    assert fixed(Growing, [0, 0, 0, 1], eval_episodes=2).play().returns.tolist() == [3, 3]


def test_a_space_that_a_later_reset_replaces_is_an_error():
    class Shrinking(Growing):
        resets = 0

        def reset(self, **options):
            result, self.resets = super().reset(**options), self.resets + 1
            self.action_space = gymnasium.spaces.Discrete(5 - self.resets)
            return result

    with opened(Shrinking) as envs:
        envs.reset()
        with pytest.raises(qiln.RunError, match=r"(?s)Now: .*\[3\].*Before: .*\[4\]"):
            advance(envs, [[0, 0]] * 2)


@pytest.mark.parametrize("depth", [0, 1])
def test_an_environment_that_catches_every_exception_still_times_out(depth, tmp_path):
    flags = {"env": ENVS + "Stubborn", "env_kwargs": {"depth": depth}, "env_timeout_seconds": 0.5}
    with pytest.raises(qiln.QilnError, match="gave no answer in"):
        train(tmp_path, **flags)


@pytest.mark.slow
def test_the_process_ends_if_no_exception_can_stop_the_environment(launch):
    script = (
        "from tests.support.host_envs import advance, opened\n"
        "flags = dict(env_kwargs=dict(depth=3), env_timeout_seconds=2)\n"
        f"with opened('{ENVS}Stubborn', **flags) as envs: envs.reset(), advance(envs, [[0, 0]])"
    )
    process = launch("-c", script)
    assert "could not be interrupted" in process.communicate(timeout=120)[1]
    assert process.returncode == 1
