import functools
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from tests.support import agents
from tests.support.collectives import sharded_step, small_and_large
from tests.support.runs import ROOT

measured = functools.cache(small_and_large)


def test_actions_do_not_depend_on_the_device_count():
    rng, spec = np.random.default_rng(0), agents.make_spec(agents.vector(2), masked=True)
    flags = {"noisy": True, "value_model": "implicit_quantiles", "epsilon_spread": 2.0}
    alone, sharded = (
        agents.make_agent(spec, 8, axis, replay="uniform", **flags) for axis in ((), agents.AXIS)
    )
    state, steps = agents.blank_state(alone), agents.random_script(rng, spec, 20, 8)
    state = agents.with_networks(state, *[agents.scrambled(state.learner.online, rng)] * 2)
    by_env = PartitionSpec(None, agents.AXIS)
    specs = agents.state_specs(sharded), by_env
    play = agents.on_devices(4, functools.partial(agents.play, sharded), specs, specs)
    agents.assert_trees_close(play(state, steps), agents.play(alone, state, steps))


@pytest.mark.slow
def test_the_sharded_step_lowers_for_accelerators():
    step, arguments = sharded_step(4, tree_fan_out=128, dtype="bfloat16")
    for platform in ("tpu", "cuda"):
        exported = jax.export.export(step, platforms=[platform])(*arguments)
        assert (exported.platforms, exported.nr_devices) == ((platform,), 4)
        assert "all_reduce" in exported.mlir_module()


@pytest.mark.slow
@pytest.mark.parametrize(
    "devices",
    [pytest.param(2, marks=pytest.mark.thorough), 4, pytest.param(8, marks=pytest.mark.thorough)],
)
def test_nothing_that_crosses_devices_grows_with_batch_capacity_or_devices(devices):
    if devices <= jax.device_count():
        small, large = measured(devices)
    else:
        command = [sys.executable, "-m", "tests.support.collectives", str(devices)]
        variables = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
        printed = subprocess.check_output(command, cwd=ROOT, env=variables, text=True)
        small, large = json.loads(printed.splitlines()[-1])
    assert small == large == measured(2)[0]
    assert {line.split()[0] for line in small} == {"all-reduce"}
    assert any(line.endswith(("[4,8]", "[8,4]")) for line in small)  # The first layer's gradient.
