import json

import numpy as np
import pytest

from qiln.errors import RunError
from qiln.runs.folder import RunFolder
from tests.support.host_envs import Faulty, advance, assert_same, opened
from tests.support.runs import train
from tests.support.training import HOST, assert_same_run, train_until_killed
from tests.support.user_envs import Steady

pytestmark = pytest.mark.usefixtures("shared_random_play")


class Plant(Steady):
    """A reset changes nothing, and its sensor is noisy."""

    actions_received = 0

    def reset(self, *, seed=None, options=None):
        return self.measure(), {}

    def step(self, action):
        Plant.actions_received += 1
        return self.measure(), 1.0, False, False, {}

    def measure(self):
        return np.random.default_rng().random(1, np.float32)


def forget_what_the_checker_found(run_dir):
    spec = json.loads((run_dir / "spec.json").read_text())
    del spec["repeats"]
    (run_dir / "spec.json").write_text(json.dumps(spec))


@pytest.mark.parametrize("is_older", [False, True])
def test_a_live_system_gets_no_action_again(is_older, tmp_path, monkeypatch):
    monkeypatch.setattr("qiln.envs.endings.LONGEST_EPISODE", 1_000)
    flags = {"env": Plant, "eval_episodes": 0, "restart_steps": 0}
    train(tmp_path, **flags)
    if is_older:
        forget_what_the_checker_found(tmp_path)
    Plant.actions_received = 0
    train(tmp_path, total_steps=440, **flags)
    assert Plant.actions_received == 36  # In the first round, all four environments reset.
    assert RunFolder.at(tmp_path).read_spec().repeats is False


def test_an_older_run_on_a_simulator_still_resumes_exactly(host_run, tmp_path):
    train_until_killed(tmp_path, 200, checkpoint_every=100, **HOST)
    forget_what_the_checker_found(tmp_path)
    train(tmp_path, checkpoint_every=100, **HOST)
    assert_same_run(tmp_path, host_run)


def test_a_snapshot_leaves_out_a_step_that_failed():
    with opened(lambda: Faulty("raise", after=2)) as envs:
        envs.reset()
        advance(envs, [[0, 1], [1, 2]])
        before = envs.snapshot()
        with pytest.raises(RunError):
            advance(envs, [[2, 2]])
        assert_same(envs.snapshot(), before)
