"""Two plain CartPole runs of format 1, which continue from their folders alone."""

import json
import shutil

import pytest

import qiln
from tests.release.readings import FIXTURES, command, evaluation, log_lines


@pytest.fixture(params=["fused", "host"])
def run_dir(request, tmp_path):
    shutil.unpack_archive(FIXTURES / "first_runs.zip", tmp_path)
    return tmp_path / request.param


@pytest.mark.parametrize("checkpoint", ["latest", "best"])
def test_a_stored_policy_gives_the_values_that_it_gave_then(run_dir, checkpoint):
    known = json.loads(run_dir.with_suffix(".json").read_text())
    values = qiln.load_policy(run_dir, checkpoint).q_values(known["observation"])
    assert values == pytest.approx(known["q_values"], rel=1e-4)


@pytest.mark.thorough
def test_a_stored_run_evaluates_and_continues_with_its_replay(run_dir):
    before = log_lines(run_dir)
    assert evaluation(run_dir)["mean_return"] == before[-1]["eval/return"]

    _, stderr = command("train", f"--run_dir={run_dir}", "--total_steps=220")
    assert "did not repeat" not in stderr
    *old, new = log_lines(run_dir)
    assert old == before
    assert (new["step"], new["replay/size"]) == (220, 128)
    assert new["learner/updates"] == before[-1]["learner/updates"] + 5
