"""What the tests read from a stored run, through public names alone.

`scripts/make_stored_runs.py` records the same readings with the version that made the run.
"""

import contextlib
import io
import json
from pathlib import Path

import jax
import numpy as np

import qiln
from qiln.cli.main import main

FIXTURES = Path(__file__).with_name("fixtures")


def command(*arguments, status=0):
    """Runs `qiln` in this process, checks its exit status, and returns stdout and stderr."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        actual = main([str(argument) for argument in arguments])
    assert actual == status, stderr.getvalue()
    return stdout.getvalue(), stderr.getvalue()


def seed_folders(run_dir):
    return sorted(run_dir.glob("seed_*")) or [run_dir]


def format_of_today(run_dir):
    """Trains a few steps in `run_dir`, and reads the format of their checkpoint."""
    settings = {"agent": "dqn", "num_envs": 1, "total_steps": 8, "eval_episodes": 0, "quiet": True}
    qiln.train(qiln.Config(env="CartPole-v1", run_dir=str(run_dir), num_devices=1, **settings))
    manifest = next(run_dir.glob("checkpoints/*/manifest-0.json"))
    return json.loads(manifest.read_text(encoding="utf-8"))["format_version"]


def log_lines(folder):
    lines = (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


def q_values(folder, episode, checkpoint="latest"):
    """The values along an episode, whose steps are the keywords of `Policy.act`."""
    policy, values = qiln.load_policy(folder, checkpoint), []
    for step in episode:
        values.append(policy.q_values(step["observation"], reward=step.get("reward")).tolist())
        policy.act(**step)
    return values


def evaluation(folder):
    stdout, _ = command("eval", f"--run_dir={folder}")
    return json.loads(stdout.splitlines()[-1])


def exported(folder, out):
    """The inputs and outputs of the run's StableHLO file, and its values for inputs of ones."""
    command("export", f"--run_dir={folder}", f"--out={out}")
    policy = jax.export.deserialize(bytearray(out.read_bytes()))
    (shapes,), _ = policy.in_tree.unflatten(policy.in_avals)
    inputs = {name: np.ones((1, *x.shape[1:]), x.dtype) for name, x in shapes.items()}
    outputs = jax.jit(policy.call)(inputs)
    return {
        "inputs": {name: f"{x.dtype}{list(x.shape)}" for name, x in inputs.items()},
        "outputs": {name: f"{x.dtype}{list(x.shape)}" for name, x in outputs.items()},
        "q_values": outputs["q_values"].tolist(),
    }


def some_normals():
    """Tells apart the releases of JAX that draw other normals from the same key."""
    return jax.random.normal(jax.random.key(0), (4,)).tolist()
