import io
import logging
import subprocess
import sys

import pytest

import qiln
from qiln.configs.schema import known_flags
from tests.support.runs import command


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "--help"],
        ["presets"],
        *(
            pytest.param(x, marks=pytest.mark.thorough)
            for x in (["--help"], ["--version"], ["eval", "-h"])
        ),
    ],
)
def test_help_and_version_start_no_back_end(arguments, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "absent")  # Any use of a back end now fails.
    process = subprocess.run(
        [sys.executable, "-m", "qiln", *arguments], capture_output=True, text=True, check=True
    )
    assert (process.stdout, process.stderr) == (command(*arguments).stdout, "")


def test_a_warning_is_printed_once(tmp_path, monkeypatch):
    elsewhere = io.StringIO()
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(elsewhere)])
    (tmp_path / "empty.flags").touch()
    outcome = command("train", f"--flagfile={tmp_path / 'empty.flags'}", "--seed=x")
    assert (outcome.stderr.count("is empty"), elsewhere.getvalue()) == (1, "")


def test_version():
    assert command("--version") == (0, f"qiln {qiln.__version__}\n", "")


def test_the_help_of_train_lists_every_flag_once():
    text = command("help", "train").stdout
    assert all(text.count(f"\n  --{name}=") == 1 for name in known_flags())


def test_presets_get_a_line_each():
    lines = dict(line.split(maxsplit=1) for line in command("presets").stdout.splitlines())
    assert {"cartpole_dqn", "cartpole_double_dqn", "cartpole_c51"} <= lines.keys()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Name a command"),
        (["trian"], "Did you mean train?"),
        (["--env=CartPole-v1"], "Start with one of train"),
        (["presets", "all"], "takes no arguments"),
    ],
)
def test_a_wrong_command_gets_status_2(arguments, words):
    outcome = command(*arguments)
    assert (outcome.status, outcome.stdout) == (2, "") and words in outcome.stderr
