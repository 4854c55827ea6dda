"""Makes the tiny stored runs that every later version must open and continue.

    python scripts/make_stored_runs.py

It trains with the qiln that Python imports, which `PYTHONPATH` can point to another checkout. The
runs go into `tests/release/fixtures/format_<N>.zip`, for that qiln's format. Beside each run, a
JSON file records what that qiln read from the run, and what it gave when it continued a copy.

A stored run is never made again, so the script only adds those that the archive lacks. Commit
121693c wrote the runs of format 1, and commit 107a1ae those of format 2.
"""

import contextlib
import json
import os
import pkgutil
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

import qiln
from qiln.agents import RECIPES

# These follow the import of qiln, so that this checkout's qiln does not hide another.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4", JAX_DISABLE_MOST_OPTIMIZATIONS="1")

from tests.release import readings

USER = "tests.release.user_code:"
MORE_STEPS = 40
# The step size is large, so that a lost optimizer, target network or ring shows in a few updates.
COMMON = {
    "hidden_sizes": "6",
    "num_envs": 4,
    "num_devices": 1,
    "batch_size": 8,
    "learning_rate": 0.01,
    "total_steps": 200,
    "log_every": 100,
    "eval_episodes": 2,
    "eval_max_steps": 30,
    "quiet": True,
}
# The ring has wrapped by step 200, and the target network is then some updates old.
RING = {
    "replay_capacity": 128,
    "warmup_steps": 64,
    "steps_per_update": 4,
    "target_period_updates": 10,
}
# Its rewards are large enough to be scaled.
LAKE = RING | {"env": "FrozenLake-v1", "env_kwargs": {"reward_schedule": [300, -100, 0]}}
# These leave the loss, the reward scale and the support to the defaults of their version, and they
# continue from their folders alone.
PLAIN = {
    "defaults": LAKE,
    "categorical": LAKE | {"agent": "c51"},
    "allround": LAKE | {"agent": "allround"},
}
# Each of the others mixes many features, since compiling is most of the time that its tests take.
RUNS: dict[str, dict[str, Any]] = PLAIN | {
    "seeds": RING
    | {
        "env": "qiln.envs.device.classic:CartPole",
        "num_seeds": 2,
        "agent": "rainbow",
        "value_model": "qiln.agents.value_models:Categorical",
        "num_atoms": 5,
        "replay": "qiln.replay.prioritized:Prioritized",
        "importance_steps": 400,
        "normalize": "running",
        "torso": f"{USER}TorsoWithTraining",
    },
    "recurrent": RING
    | {
        "env": f"{USER}Depot",
        "core": "lstm",
        "core_size": 4,
        "core_sees_reward": True,
        "sequence_length": 3,
        "burn_in": 1,
        "value_rescaling": True,
        "bootstrap": "munchausen",
        "learn_temperature": True,
        "constraint_weight": 0.1,
        "entropy_weight": 0.1,
        "l2_weight": 0.01,
        "epsilon_steps": 400,
        "spectral_norm": True,
    },
    "rollout": {
        "env": f"{USER}Catch",
        "agent": "pqn",
        "rollout_length": 4,  # Step 200 is in the middle of a rollout.
        "frame_stack": 2,
        "core": "gru",
        "core_size": 4,
        "sequence_length": 2,
        "batch_size": 4,
        "epsilon_steps": 400,
        "learning_rate_steps": 400,
    },
    "temperature": RING
    | {
        "env": f"{USER}Lamp",
        "agent": "discrete_sac",
        "hidden_sizes": "3",
        "value_model": "implicit_quantiles",
        "num_quantiles": 3,
        "random_shift": 1,
        "optimizer": "rmsprop",
        "target_step_size": 0.5,
    },
    "own_parts": RING
    | {
        "env": "jax/CartPole-v1",
        "num_devices": 2,
        "agent": f"{USER}AGENT",
        "torso": f"{USER}Torso",
        "optimism": 0.4,
        "penalty_weight": 0.1,
        "replay": "uniform",
    },
}


def episode(env: str) -> list[dict[str, Any]]:
    """Three made-up steps, as the keywords of `Policy.act`."""

    def picture(time: int, side: int, channels: int, top: int) -> list[Any]:
        y, x, channel = np.indices((side, side, channels))
        return (top * ((x + 2 * y + channel + time) % 3 == 0)).tolist()

    def step(time: int) -> dict[str, Any]:
        if env.endswith("Depot"):
            observation = {"level": [time % 2, 2 - time], "order": [time, [3.0 * time]]}
            return {"observation": observation | {"action_mask": [1, 0, 0, 1, 0]}, "reward": 30.0}
        if env.startswith("FrozenLake"):
            return {"observation": 4 * time}
        if env.endswith("Catch"):
            return {"observation": picture(time, 5, 2, 1), "mask": [False, False, True]}
        if env.endswith("Lamp"):
            stack = [picture(time + frame, 5, 3, 200) for frame in range(2)]
            return {"observation": {"picture": picture(time, 8, 1, 255), "stack": stack}}
        return {"observation": [0.02 * time, -0.3, 0.05, 0.4 - 0.5 * time]}

    return [step(time) for time in range(3)]


def make(run_dir: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Trains a run, and returns what this qiln reads from it and from a continued copy."""
    # qiln's own classes are passed as objects, so that qiln itself writes their import paths.
    paths = {name: x for name, x in settings.items() if str(x).startswith("qiln.")}
    classes = {name: pkgutil.resolve_name(path) for name, path in paths.items()}
    qiln.train(qiln.Config(run_dir=str(run_dir), **settings | classes))

    steps, folders = episode(settings["env"]), readings.seed_folders(run_dir)
    repeated = {} if run_dir.name in PLAIN else settings
    longer = repeated | {"total_steps": settings["total_steps"] + MORE_STEPS}
    flags = [f"--{name}={value}" for name, value in longer.items()]
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(run_dir, Path(scratch, "run"))
        readings.command("train", f"--run_dir={copy}", *flags)
        noisy = "--noisy=true" in (run_dir / "config.flags").read_text(encoding="utf-8")
        return {
            "episode": steps,
            "q_values": [readings.q_values(folder, steps) for folder in folders],
            "evaluation": readings.evaluation(folders[-1]),
            "export": readings.exported(folders[-1], Path(scratch, "policy.stablehlo")),
            "continuing_flags": flags,
            "normals": readings.some_normals() if noisy else None,
            "continued": [
                {"q_values": readings.q_values(x, steps), "line": readings.log_lines(x)[-1]}
                for x in readings.seed_folders(copy)
            ],
        }


def main() -> None:
    print(f"Training with {Path(qiln.__file__).parent}")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        out = readings.FIXTURES / f"format_{readings.format_of_today(Path('probe'))}.zip"
        for name, settings in RUNS.items():
            with zipfile.ZipFile(out, "a", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
                is_offered = name != "allround" or name in RECIPES  # It came with format 2.
                if f"{name}.json" in archive.namelist() or not is_offered:
                    continue
                known = make(Path(name), COMMON | settings)
                for path in sorted(Path(name).rglob("*")):
                    if path.is_file() and path.name != ".lock":
                        archive.write(path)
                archive.writestr(f"{name}.json", json.dumps(known))
            print(f"Added {name} to {out}.", flush=True)


if __name__ == "__main__":
    main()
