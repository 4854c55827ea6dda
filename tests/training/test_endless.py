import json

import pytest

from qiln.runs.folder import RunFolder
from tests.support.runs import command, train, train_command
from tests.support.training import assert_same_run, train_until_killed

ENVS = "tests.support.endless_envs:"

pytestmark = pytest.mark.usefixtures("shared_random_play")


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    monkeypatch.setattr("qiln.envs.endings.LONGEST_EPISODE", 3_000)


@pytest.mark.parametrize("env", ["Drift", "DriftOnDevice"])
def test_an_endless_task_is_restarted_scored_by_the_step_and_resumed(env, tmp_path):
    flags = {"env": ENVS + env, "total_steps": 450, "eval_max_steps": None}
    flags |= {"checkpoint_every": 250, "log_every": 25}
    outcome = train_command(tmp_path / "whole", quiet=False, **flags)
    assert "a random policy's reward a step is -2" in outcome.stderr
    assert "Final reward a step: -2," in outcome.stderr

    train_until_killed(tmp_path / "split", 300, **flags)
    result = train(tmp_path / "split", restart_steps="auto", **flags)
    assert_same_run(tmp_path / "split", tmp_path / "whole")
    assert (result.score, result.score_metric) == (-2, "eval/reward_per_step")
    assert result.settings["restart_steps"] == 25
    ended = [line for line in result.metrics if "train/episode_length" in line]
    assert [line["train/episode_length"] for line in ended] == [25, 25, 50]
    assert {line["train/reward_per_step"] for line in ended} == {-2}
    assert result.metrics[-1]["eval/episode_length"] == 1_000


def test_an_endless_task_is_compared_with_random_play_by_the_step(tmp_path, caplog):
    train(tmp_path, env=ENVS + "Drift", eval_max_steps=None, eval_episodes=5)
    assert "no better than random play: -2 against -2.\nThose are rewards a step" in caplog.text


def test_qiln_eval_gives_the_reward_a_step_unless_the_task_is_made_to_end(tmp_path):
    train(tmp_path, env=ENVS + "Drift", eval_max_steps=None)
    endless, limited = (
        json.loads(command("eval", f"--run_dir={tmp_path}", *flags).stdout)
        for flags in ([], ['--eval_env_kwargs={"limit": 1500}'])
    )
    assert (endless["reward_per_step"], endless["mean_length"]) == (-2, 1_000)
    assert limited["mean_return"] == -3_000 and "reward_per_step" not in limited


def test_a_task_that_ends_late_is_not_restarted(tmp_path):
    result = train(tmp_path, env=ENVS + "Drift", env_kwargs={"limit": 2_500}, eval_max_steps=None)
    assert (result.score, result.score_metric) == (-5_000, "eval/return")
    assert result.settings["restart_steps"] == 0
    assert RunFolder.at(tmp_path).read_spec().long_episode_steps == 2_500
