"""Small runs for tests."""

import contextlib
import io
from pathlib import Path
from typing import NamedTuple

import qiln
from qiln.cli.main import main
from qiln.runs.metrics_log import read_metrics

ROOT = Path(__file__).parents[2]
TASKS = "tests.support.device_envs:"

# Tests that change only what is not compiled in (steps, periods, folders) share one program.
TINY = {
    "env": "jax/CartPole-v1",
    "agent": "dqn",
    "hidden_sizes": "16",
    "num_envs": 4,
    "num_devices": 1,
    "batch_size": 16,
    "replay_capacity": 256,
    "warmup_steps": 32,
    "steps_per_update": 4,
    "epsilon_steps": 100,
    "target_period_updates": 10,
    "total_steps": 400,
    "log_every": 100,
    "eval_every": 0,
    "eval_episodes": 2,
    "eval_max_steps": 50,
    "quiet": True,
}


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str


def tiny(run_dir, **changes):
    """The settings of a tiny run. A change to None leaves that flag out."""
    settings = TINY | {"run_dir": str(run_dir)} | changes
    return {name: value for name, value in settings.items() if value is not None}


def train(run_dir, callback=None, **changes):
    return qiln.train(qiln.Config(**tiny(run_dir, **changes)), callback)


def as_flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def command(*arguments):
    """Runs `qiln` in this process."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        status = main([str(argument) for argument in arguments])
    return Outcome(status, stdout.getvalue(), stderr.getvalue())


def train_command(run_dir, *flags, **changes):
    return command("train", *as_flags(tiny(run_dir, **changes)), *flags)


def reproducible_lines(run_dir):
    """The log without its wall-clock tags."""
    lines = read_metrics(Path(run_dir) / "metrics.jsonl")
    return [{tag: x for tag, x in line.items() if not tag.startswith("time/")} for line in lines]
