"""Trains presets on MinAtar and Atari, one timed run at a time, and scores their final policies.

    python scripts/games.py minatar_fast                          # every game and seed
    python scripts/games.py minatar_dqn --games breakout --seeds 0
    python scripts/games.py atari_fast atari_rainbow_dopamine     # these need a GPU

Each run's summary goes to docs/scores/, from which scripts/results_page.py makes the page. MinAtar
runs are pinned to one core, which needs Linux: start several commands with different --core.
Settings were tuned on seeds from 100 up; these runs start at seed 0.
"""

import argparse
import dataclasses
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.results import describe_machine
from environment import ROOT

SUMMARIES = ROOT / "docs" / "scores"
MINATAR = ("asterix", "breakout", "freeway", "seaquest", "space_invaders")


@dataclasses.dataclass(frozen=True)
class Study:
    games: tuple[str, ...]
    seeds: int
    flags: tuple[str, ...] = ()  # Beside the preset's.


STUDIES = {
    "minatar_dqn": Study(MINATAR, 2, ("--total_steps=1M",)),
    "minatar_fast": Study(MINATAR, 3),
    "atari_fast": Study(("Pong", "Breakout"), 3),
    "atari_rainbow_dopamine": Study(("Pong",), 1, ("--num_envs=64", "--total_steps=2.5M")),
}


def measure(preset: str, game: str, seed: int, run_dir: Path) -> dict[str, Any]:
    flags = [f"--flagfile={preset}", f"--seed={seed}", *STUDIES[preset].flags]
    env = f"minatar/{game}" if game in MINATAR else f"ALE/{game}-v5"
    started, before = time.perf_counter(), os.times()
    _qiln("train", run_dir, f"--env={env}", *flags, "--eval_episodes=0", "--delete_replay_at_end")
    seconds, after = time.perf_counter() - started, os.times()
    busy = sum(after[2:4]) - sum(before[2:4])  # The children's user and system time.

    scoring = ["--eval_episodes=64"]
    if game in MINATAR:
        original = ["--env=minatar.gym:BaseEnv", f"--env_kwargs={json.dumps({'game': game})}"]
        scoring = ["--eval_episodes=100", *original]
    return {
        "seconds": round(seconds),
        "processor_seconds": round(busy),
        "final": json.loads(_qiln("eval", run_dir, *scoring).splitlines()[-1]),
        "curve": training_curve(run_dir),
        "machine": describe_machine(sys.executable),
    }


def training_curve(run_dir: Path) -> list[tuple[int, float]]:
    """Each log line's step, and the mean return of the episodes that ended since the last."""
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    return [(x["step"], round(x["train/return"], 2)) for x in lines if "train/return" in x]


def _qiln(command: str, run_dir: Path, *flags: str) -> str:
    words = [sys.executable, "-m", "qiln", command, f"--run_dir={run_dir}", *flags]
    return subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("presets", nargs="+", choices=STUDIES)
    parser.add_argument("--games", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--core", type=int, default=0, help="the core for MinAtar runs")
    parser.add_argument("--runs", type=Path, default=ROOT / "runs" / "games")
    options, all_cores = parser.parse_args(), os.sched_getaffinity(0)
    for preset in options.presets:
        if unknown := set(options.games or ()) - set(STUDIES[preset].games):
            parser.error(f"{preset} is not measured on {', '.join(sorted(unknown))}")

    options.runs.mkdir(parents=True, exist_ok=True)
    for preset in options.presets:
        games, seeds = options.games or STUDIES[preset].games, range(STUDIES[preset].seeds)
        for seed, game in itertools.product(options.seeds or seeds, games):
            os.sched_setaffinity(0, [options.core] if game in MINATAR else all_cores)
            # A new folder, since a run that is continued cannot be timed.
            run_dir = tempfile.mkdtemp(prefix=f"{preset}-{game}-{seed}-", dir=options.runs)
            summary = measure(preset, game, seed, Path(run_dir))
            path = SUMMARIES / preset / f"{game}_{seed}.json"
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(summary) + "\n", encoding="utf-8")
            print(preset, game, seed, summary["final"], flush=True)


if __name__ == "__main__":
    main()
