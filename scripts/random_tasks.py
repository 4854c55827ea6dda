"""Trains the default agent on small random tasks, and compares it with their known optimum.

    python scripts/random_tasks.py                      # tasks 0 to 99
    python scripts/random_tasks.py --tasks 1000 1020    # tasks from 1,000 up are for tuning

A run gets only its environment and --total_steps. Its score is the share of the gap from random
play to the optimum that its final policy closes, in discounted return. All three are exact.
Scores go to docs/scores/random_tasks.json, from which scripts/results_page.py makes the page.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

import qiln

SUMMARY = Path(__file__).parents[1] / "docs" / "scores" / "random_tasks.json"
STEPS, DISCOUNT, GOAL = 100_000, 0.99, 0.95
REWARDS, SIZES = ("skewed", "rare", "late"), ("tiny", "usual", "huge")
ENDINGS = ("terminated", "truncated", "endless")
_STATES, _FEATURES = 16, 6  # Every task has the same spaces, and leaves some states unused.
_EXPONENTS = {"tiny": (-6, -3), "usual": (0, 0), "huge": (3, 6)}
_CORRIDOR = {2: 6, 3: 4}  # By the number of actions: random play gets through once in 64 or 81.


class Task(NamedTuple):
    """Arrays start with `[states, actions]`. A reward is `size * (mean + spread * noise)`."""

    rewards: str
    size_name: str
    ending: str
    size: float
    mean: np.ndarray
    spread: np.ndarray
    rare_probability: np.ndarray  # For rare rewards, the noise has two values.
    termination: np.ndarray
    transitions: np.ndarray  # [states, actions, states]
    starts: int  # An episode starts in one of the first so many states.
    time_limit: int | None
    features: np.ndarray | None  # [states, features], unless states are seen as Discrete values

    def observe(self, state: int) -> Any:
        return state if self.features is None else self.features[state]

    def backed_up(self, values: np.ndarray) -> np.ndarray:
        """Q-values `[states, actions]`, given the values of the next states."""
        return self.mean + DISCOUNT * (1 - self.termination) * (self.transitions @ values)

    def value(self, policy: np.ndarray) -> float:
        """The return from the start, for probabilities `[states, actions]`."""
        moves = np.einsum("sa,sat->st", policy * (1 - self.termination), self.transitions)
        values = np.linalg.solve(np.eye(_STATES) - DISCOUNT * moves, (policy * self.mean).sum(1))
        return float(values[: self.starts].mean())

    def best_actions(self) -> np.ndarray:
        """By value iteration."""
        values = np.zeros(_STATES)
        for _ in range(3_000):
            values = self.backed_up(values).max(1)
        return self.backed_up(values).argmax(1)

    def gap_closed(self, actions: Any) -> float:
        count = self.mean.shape[1]
        random = self.value(np.full_like(self.mean, 1 / count))
        found, best = (self.value(np.eye(count)[x]) for x in (actions, self.best_actions()))
        return (found - random) / (best - random)


def make_task(seed: int) -> Task:
    random = np.random.default_rng(seed)
    rewards, size_name, ending = (str(random.choice(x)) for x in (REWARDS, SIZES, ENDINGS))
    states, actions = int(random.integers(4, 9)), int(random.integers(2, 4))
    shape = _STATES, actions

    transitions = np.zeros((*shape, _STATES))
    for place in np.ndindex(shape):
        reached = random.choice(states, random.integers(1, 4), replace=False)
        transitions[place][reached] = random.dirichlet(np.ones(len(reached)))
    ring = np.arange(states)  # Some action leads on to the next state, so all can be reached.
    leads_on = ring, random.integers(actions, size=states)
    transitions[leads_on] = (transitions[leads_on] + np.eye(_STATES)[(ring + 1) % states]) / 2
    termination = random.uniform(0.02, 0.3, shape) * (ending == "terminated")

    # Half of the actions gamble. Their usual reward lies this far from their mean.
    mean = random.uniform(-1, 1, shape)
    spread = random.uniform(0.5, 1, shape) * random.choice([-1, 0, 0, 1], shape)
    if rewards == "late":  # From state 0, a corridor that pays nothing leads to a large prize.
        corridor = [0, *range(states, states + _CORRIDOR[actions] - 1), 0]
        for state, following in itertools.pairwise(corridor):
            place = state, random.integers(actions)
            transitions[place], termination[place], mean[place] = np.eye(_STATES)[following], 0, 0
        mean[place], spread = 10 ** random.uniform(2, 3), 0 * spread
    return Task(
        *(rewards, size_name, ending, 10 ** random.uniform(*_EXPONENTS[size_name])),
        *(mean, spread, random.uniform(0.05, 0.2, shape), termination, transitions, states),
        time_limit=int(random.integers(20, 201)) if ending == "truncated" else None,
        features=np.float32(random.uniform(-1, 1, (_STATES, _FEATURES)))
        if random.random() < 0.5
        else None,
    )


class RandomTask(gymnasium.Env):
    """It does not declare its time limit."""

    def __init__(self, seed: int) -> None:
        self.task = task = make_task(seed)
        self._cumulative = task.transitions.cumsum(-1)
        self.action_space = gymnasium.spaces.Discrete(task.mean.shape[1])
        self.observation_space = gymnasium.spaces.Discrete(_STATES)
        if task.features is not None:
            self.observation_space = gymnasium.spaces.Box(-1, 1, (_FEATURES,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state, self._steps = int(self.np_random.integers(self.task.starts)), 0
        return self.task.observe(self._state), {}

    def step(self, action):
        task, place = self.task, (self._state, action)
        move, end, luck = self.np_random.random(3)
        if task.rewards == "rare":
            noise = (luck < task.rare_probability[place]) / task.rare_probability[place] - 1
        else:  # A log-normal with a mean of 0, and a median of -1.
            noise = (self.np_random.lognormal() - np.exp(0.5)) / (np.exp(0.5) - 1)
        reward = task.size * (task.mean[place] + task.spread[place] * noise)
        cumulative = self._cumulative[place]
        self._state = int(np.searchsorted(cumulative, move * cumulative[-1], "right"))
        self._steps += 1
        ends = bool(end < task.termination[place]), self._steps == task.time_limit
        return task.observe(self._state), float(reward), *ends, {}


def score(seed: int, **settings: Any) -> float:
    task, settings = make_task(seed), {"total_steps": STEPS, "quiet": True, **settings}
    with tempfile.TemporaryDirectory() as folder:
        env = {"env": RandomTask, "env_kwargs": {"seed": seed}}
        policy = qiln.train(qiln.Config(**env, run_dir=folder, **settings)).policy
        return task.gap_closed([policy.act(task.observe(state)) for state in range(_STATES)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", nargs=2, type=int, default=(0, 100), metavar=("FIRST", "END"))
    parser.add_argument("--out", type=Path, default=SUMMARY)
    options = parser.parse_args()
    for seed in range(*options.tasks):
        closed, (rewards, size, ending) = score(seed), make_task(seed)[:3]
        print(f"Task {seed}, {rewards} and {size} rewards, {ending}: {closed:.3f}", flush=True)
        summary = json.loads(options.out.read_bytes()) if options.out.exists() else {}
        entry = {"rewards": rewards, "size": size, "ending": ending, "score": round(closed, 4)}
        options.out.write_text(json.dumps(summary | {str(seed): entry}) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
