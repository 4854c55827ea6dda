"""Trains the default agent on a suite of tasks with no tuning, and scores their final policies.

    python scripts/untuned.py                                  # the whole table
    python scripts/untuned.py --methods qiln --tasks Taxi --seeds 0 1

A qiln run gets only --env, --total_steps and --seed. `sb3` is Stable-Baselines3's DQN with
its defaults, which is installed into .venv-peers on first use. Each run is pinned to one core, on
Linux. Scores go to docs/scores/untuned.json, from which scripts/results_page.py makes the page.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from benchmarks.peers import Peers
from environment import ROOT

SUMMARY = ROOT / "docs" / "scores" / "untuned.json"
METHODS = ("qiln", "sb3")
_PACKAGES_FOR_SB3 = ("gymnasium[box2d]", "minigrid", "minatar")


class Task(NamedTuple):
    env: str
    steps: int
    goal: float
    episodes: int = 100


TASKS = {
    "CartPole": Task("CartPole-v1", 200_000, 475, episodes=40),
    "Acrobot": Task("Acrobot-v1", 200_000, -90),
    "MountainCar": Task("MountainCar-v0", 300_000, -125),
    "LunarLander": Task("LunarLander-v3", 300_000, 200),
    "Taxi": Task("Taxi-v4", 200_000, 7.5, episodes=400),
    "FrozenLake8x8": Task("FrozenLake8x8-v1", 200_000, 0.8, episodes=400),
    "Empty-Random-6x6": Task("minigrid:MiniGrid-Empty-Random-6x6-v0", 100_000, 0.9),
    "DoorKey-5x5": Task("minigrid:MiniGrid-DoorKey-5x5-v0", 200_000, 0.9),
    "Breakout": Task("minatar/breakout", 1_000_000, 15),
}


def run_on(core: int, *command: str) -> tuple[str, float]:
    """Runs a command on one core. Returns its output, and its processor time in seconds."""
    with subprocess.Popen(
        ["taskset", "-c", str(core), *command], stdout=subprocess.PIPE
    ) as process:
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    return output, usage.ru_utime + usage.ru_stime


def measure_qiln(task: Task, seed: int, core: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        qiln, run_dir = (sys.executable, "-m", "qiln"), f"--run_dir={folder}"
        flags = f"--env={task.env} --total_steps={task.steps} --seed={seed}"
        _, seconds = run_on(core, *qiln, "train", *flags.split(), run_dir, "--quiet")
        output, _ = run_on(core, *qiln, "eval", run_dir, f"--eval_episodes={task.episodes}")
    return json.loads(output.splitlines()[-1])["mean_return"], seconds


def measure_sb3(python: str, task: Task, seed: int, core: int) -> tuple[float, float]:
    arguments = map(str, (task.env, task.steps, seed, task.episodes))
    output, seconds = run_on(core, python, str(ROOT / "scripts" / "untuned_sb3.py"), *arguments)
    return float(output.splitlines()[-1]), seconds


def install_sb3(peers_dir: Path) -> str:
    machine = {"backend": "cpu", "versions": {"jax": "unused"}}
    python = Peers(peers_dir, sys.executable, machine).python("sb3")
    subprocess.run([python, "-m", "pip", "install", "--quiet", *_PACKAGES_FOR_SB3], check=True)
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--peers_dir", type=Path, default=ROOT / ".venv-peers")
    parser.add_argument("--out", type=Path, default=SUMMARY)
    options, free_cores = parser.parse_args(), SimpleQueue[int]()
    sb3_python = install_sb3(options.peers_dir) if "sb3" in options.methods else ""
    for core in os.sched_getaffinity(0):
        free_cores.put(core)

    def measure(run: tuple[str, int, str]) -> tuple[float, float]:
        (method, seed, name), core = run, free_cores.get()
        try:
            if method == "sb3":
                return measure_sb3(sb3_python, TASKS[name], seed, core)
            return measure_qiln(TASKS[name], seed, core)
        finally:
            free_cores.put(core)

    runs = list(itertools.product(options.methods, options.seeds, options.tasks))
    with ThreadPoolExecutor(free_cores.qsize()) as pool:
        for (method, seed, name), (score, seconds) in zip(
            runs, pool.map(measure, runs), strict=True
        ):
            print(f"{method} on {name}, seed {seed}: {score:.4g} in {seconds:.0f} s", flush=True)
            summary = json.loads(options.out.read_bytes()) if options.out.exists() else {}
            entry = {"score": round(score, 3), "processor_seconds": round(seconds)}
            summary.setdefault(method, {}).setdefault(name, {})[str(seed)] = entry
            options.out.write_text(json.dumps(summary, sort_keys=True) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
