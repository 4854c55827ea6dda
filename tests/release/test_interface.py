"""The names, logged tags and exit statuses of the released manual. Defaults are free to change."""

import importlib
import inspect
import json
import signal
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import qiln
from tests.release import names
from tests.release.readings import FIXTURES, command, log_lines
from tests.support.runs import train


@pytest.mark.parametrize("module", names.API)
def test_the_names_on_the_api_page_are_still_there(module):
    assert set(names.API[module].split()) <= set(dir(importlib.import_module(module)))


def test_the_import_paths_that_stored_runs_hold_still_name_classes():
    for module, classes in names.STORED_CLASSES.items():
        for name in classes.split():
            assert inspect.isclass(getattr(importlib.import_module(module), name)), name


def test_errors_are_caught_as_the_manual_says():
    assert issubclass(qiln.UsageError, qiln.QilnError) and issubclass(qiln.RunError, qiln.QilnError)


def test_recipes_and_presets_keep_their_names():
    assert set(names.RECIPES.split()) <= set(qiln.agents.RECIPES)
    listed = {line.split()[0] for line in command("presets")[0].splitlines() if line[:1].strip()}
    for name in names.PRESETS.split():
        assert name in listed
        qiln.Config(flagfile=name)


@pytest.mark.slow
def test_new_runs_log_the_tags_of_the_manual(tmp_path, host_run):
    flags = {"env": "tests.release.user_code:CatchWithInfo", "agent": "c51", "log_info": "time"}
    train(tmp_path, **flags, checkpoint_every=100, eval_every=100)
    tags, shown, histograms = set(), {"step"}, set()
    for run_dir in (tmp_path, host_run):
        tags.update(*log_lines(run_dir))
        events = EventAccumulator(str(run_dir)).Reload().Tags()
        shown.update(events["scalars"])
        histograms.update(events["histograms"])
    assert set(names.TAGS.split()) - (tags & shown) == set()
    assert histograms >= {"learner/q", "learner/td_error", "replay/priority"}


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("--version", 0),
        ("--help", 0),
        ("", 2),
        ("no_such_command", 2),
        ("train --env=jax/CartPole-v1 --no_such_flag=1", 2),
        ("train --env=jax/CartPole-v1 --discount=2", 2),
        ("train --env=jax/NoSuchTask", 2),
        ("sweep --run_dir=absent", 2),
        ("eval --run_dir=absent", 2),
        ("export --run_dir=absent --out=policy.stablehlo", 2),
        ("report absent", 2),
    ],
)
def test_exit_statuses_before_the_first_step(arguments, status, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command(*arguments.split(), status=status)


def interrupted_run(run_dir, **kwargs):
    kwargs["log"] = str(run_dir / "metrics.jsonl")
    return [
        "train",
        f"--run_dir={run_dir}",
        "--env=tests.release.user_code:Interrupted",
        f"--env_kwargs={json.dumps(kwargs)}",
        "--agent=dqn",
        *("--num_envs=1", "--log_every=8", "--total_steps=800", "--eval_episodes=0", "--quiet"),
    ]


@pytest.mark.slow
def test_a_failure_in_mid_run_exits_with_1(tmp_path):
    _, stderr = command(*interrupted_run(tmp_path / "run"), status=1)
    assert "The depot is on fire." in stderr


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("SIGTERM", marks=pytest.mark.slow),
        pytest.param("SIGINT", marks=pytest.mark.thorough),
        pytest.param("SIGUSR1", marks=pytest.mark.thorough),
    ],
)
def test_a_signal_exits_with_128_plus_its_number(name, tmp_path):
    number = int(getattr(signal, name))
    arguments = interrupted_run(tmp_path / "run", signal_number=number)
    process = subprocess.run(
        [sys.executable, "-m", "qiln", *arguments],
        cwd=FIXTURES.parents[2],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 128 + number, process.stderr
