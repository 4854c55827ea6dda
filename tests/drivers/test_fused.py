"""A guard on speed that needs no clock."""

import math
import re

import numpy as np
import pytest

import qiln
from qiln.training.job import make_job
from tests.support.runs import tiny

CAPACITY = 2**16


def copied_sizes(program):
    """The elements of each array that a compiled program copies."""
    shapes = re.findall(r" = \w+\[([\d,]*)\]\S* copy\(", program)
    return [math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes]


@pytest.mark.slow
@pytest.mark.parametrize(
    "replay", ["prioritized", pytest.param("uniform", marks=pytest.mark.thorough)]
)
def test_a_chunk_never_copies_the_ring_or_the_trees_leaves(replay):
    config = qiln.Config(**tiny("", replay=replay, replay_capacity=CAPACITY, n_step=3))
    driver = make_job(config).driver([0])
    lowered = driver.chunk.jitted.lower(driver.shapes, np.zeros(4, np.int32))
    sizes = copied_sizes(lowered.compile().as_text())
    assert sizes  # A loop always copies a few counters, so the pattern must find some.
    assert max(sizes) < CAPACITY // 2
