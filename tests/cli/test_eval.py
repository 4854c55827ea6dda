"""One run, trained on four devices, met through `qiln eval` and `qiln.load_policy`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import qiln
from tests.support.runs import ROOT, command, train

DRAWN = "tests.support.user_envs:Drawn"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Training pays 1 a step for 5 steps, and evaluation 2 a step."""
    return train(
        tmp_path_factory.mktemp("eval") / "my run",
        env=DRAWN,
        eval_env_kwargs={"pay": 2.0},
        log_info="load",
        num_devices=4,
        hidden_sizes="",
        discount=0.9,
        learning_rate=0.05,
        target_period_updates=5,
        steps_per_update=2,
        total_steps=1_600,
        eval_every=800,
        checkpoint_every=800,
    )


def evaluate(run, *flags):
    status, stdout, stderr = command("eval", f"--run_dir={run.run_dir}", *flags)
    assert status == 0, stderr
    return json.loads(stdout.splitlines()[-1]), stderr


@pytest.mark.slow
def test_a_time_limit_is_no_ending_for_the_host_driver(run):
    np.testing.assert_allclose(qiln.load_policy(run.run_dir).q_values([1.0]), 10, atol=0.3)


def test_info_is_logged_and_evaluation_has_its_own_keyword_arguments(run):
    line = run.metrics[-1]
    assert (line["info/load"], line["train/return"], line["eval/return"]) == (0.25, 5, 10)
    assert line["actions/0"] + line["actions/1"] == pytest.approx(1)


def test_the_defaults_are_the_runs(run):
    assert evaluate(run)[0] == {
        "mean_return": 10,
        "std_return": 0,
        "mean_length": 5,
        "episodes": 2,
        "capped_episodes": 0,
        "step": 1_600,
    }


@pytest.mark.parametrize(
    ("flag", "key", "value"),
    [
        ('--eval_env_kwargs={"pay": 3}', "mean_return", 15),
        ('--env_kwargs={"limit": 7}', "mean_return", 7),
        ("--env=tests.support.device_envs:Constant", "mean_return", 5),
        (f"--env={DRAWN}", "mean_return", 10),  # Its own keywords stay.
        ("--eval_episodes=9", "episodes", 9),
        ("--checkpoint=800", "step", 800),
        ("--checkpoint=best", "step", 1_600),
    ],
)
def test_flags_override_the_run(run, flag, key, value):
    assert evaluate(run, flag)[0][key] == value


def test_capped_episodes_are_pointed_out(run):
    result, stderr = evaluate(run, '--env_kwargs={"limit": null}', "--eval_max_steps=50")
    assert (result["mean_return"], result["capped_episodes"]) == (50, 2)
    assert "2 of 2 episodes were capped at --eval_max_steps=50" in stderr


def test_a_video_comes_with_the_score(run, tmp_path):
    image = pytest.importorskip("PIL.Image")
    result, stderr = evaluate(run, f"--video={tmp_path / 'play.gif'}", "--video_steps=3")
    assert result["mean_return"] == 10 and "Wrote 3 steps" in stderr
    with image.open(tmp_path / "play.gif") as gif:
        assert gif.n_frames == 4


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--run_dir=", "Name the run"),
        ("--run_dir=.", "holds no run"),
        ("--checkpoint=7", "800"),
        ("--checkpoint=last", "latest, best or a step"),
        ("--eval_episodes=0", "above 0"),
        (".", "Write flags as --run_dir=."),
        ("--eval_episode=3", "Did you mean --eval_episodes?"),
        ("--eval_noop_max=3", "only for Atari"),
        ("--env=CartPole-v1", "other spaces"),
        ("--video=play.avi", ".gif or .mp4"),
        ("--video=absent/play.gif", "folder is missing"),
        ("--video=play.gif --video_steps=2001", "write an .mp4"),
        ("--video=play.gif --env=tests.support.user_envs:Steady", "draws no pictures"),
    ],
)
def test_mistakes_are_explained_and_write_nothing(run, flags, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, stdout, stderr = command("eval", f"--run_dir={run.run_dir}", *flags.split())
    assert (status, stdout) == (2, "") and cause in stderr
    assert not list(tmp_path.iterdir())


def test_a_video_without_the_extra_gives_the_install_command(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    status, _, stderr = command("eval", f"--run_dir={run.run_dir}", f"--video={tmp_path}/a.gif")
    assert status == 2 and '".[plots]"' in stderr


@pytest.mark.slow
def test_the_run_loads_on_one_device_without_its_environment(run):
    script = (
        "import sys, jax, qiln; from qiln.cli.main import main\n"
        "print(qiln.load_policy(sys.argv[1]).q_values([0.5]).tolist())\n"
        "assert jax.device_count() == 1 and 'gymnasium' not in sys.modules\n"
        "sys.exit(main(['eval', '--run_dir=' + sys.argv[1]]))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script, run.run_dir],
        cwd=ROOT,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
        text=True,
    )
    values, result = map(json.loads, printed.splitlines())
    assert values == run.policy.q_values([0.5]).tolist() and result == evaluate(run)[0]
