"""Which of an evaluation's numbers is a run's score."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

RETURN_TAG, REWARD_PER_STEP_TAG = "eval/return", "eval/reward_per_step"
_SUMS = (RETURN_TAG, "eval/return_std")


def score_tag(lines: Iterable[Mapping[str, Any]]) -> str:
    """The tag by which these log lines, of one run or of several on one task, are scored.

    It is the reward a step if the task never ends. One evaluation in which an episode did end
    shows that the task has a goal, and its reward a step may then be the same for any policy.
    """
    never_ends = [REWARD_PER_STEP_TAG in line for line in lines if RETURN_TAG in line]
    return REWARD_PER_STEP_TAG if never_ends and all(never_ends) else RETURN_TAG


def per_step(lines: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The evaluations of a task that never ends, with their returns divided by their length."""
    return [
        {**line, **{tag: line[tag] / line["eval/episode_length"] for tag in _SUMS}}
        for line in lines
        if RETURN_TAG in line
    ]
