"""The best policy, which is kept apart from the checkpoints."""

import jax
import numpy as np
import pytest

import qiln
from qiln.runs.checkpoint import Checkpoint, write_checkpoint
from tests.support.runs import train
from tests.support.training import HOST, contents, copy_of, train_until_killed

pytestmark = pytest.mark.usefixtures("shared_random_play")


def test_the_best_policy_is_kept_apart_across_a_kill(tmp_path):
    flags = {"eval_every": 100, "checkpoint_every": 100}
    train_until_killed(tmp_path, 200, **flags)
    scores = {line["step"]: line["eval/return"] for line in train(tmp_path, **flags).metrics}
    score, step = max((score, step) for step, score in scores.items())
    assert Checkpoint(tmp_path / "best").record == {"step": step, "score": score}
    found, expected = (qiln.load_policy(tmp_path, which).params for which in ("best", step))
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_a_worse_policy_never_replaces_the_best(fused_run, tmp_path):
    run_dir = copy_of(fused_run, tmp_path)
    best = {"step": 400, "score": 51.0}  # Episodes are capped at 50 steps.
    write_checkpoint(
        run_dir / "best", best, [("policy", Checkpoint(run_dir / "best").read("policy"))]
    )
    train(run_dir, total_steps=404, eval_every=404)
    assert Checkpoint(run_dir / "best").record == best


@pytest.mark.parametrize(
    "change",
    [
        {"eval_max_steps": 2},
        pytest.param({"eval_env_kwargs": {"max_episode_steps": 2}}, marks=pytest.mark.slow),
    ],
)
def test_scores_of_different_evaluations_are_not_compared(change, host_run, tmp_path, caplog):
    run_dir = copy_of(host_run, tmp_path)
    assert train(run_dir, total_steps=404, **HOST, **change).score == 2
    assert Checkpoint(run_dir / "best").record == {"step": 404, "score": 2}
    assert contents(run_dir / "best.set_aside") == contents(host_run / "best")
    assert f"--{next(iter(change))} changes the evaluation" in caplog.text


def test_a_damaged_best_policy_is_set_aside_for_a_new_one(fused_run, tmp_path):
    run_dir = copy_of(fused_run, tmp_path)
    (run_dir / "best" / "manifest-0.json").write_text("{")
    train(run_dir, total_steps=404)
    assert Checkpoint(run_dir / "best").record["step"] == 404
    assert contents(run_dir / "best.set_aside/policy") == contents(fused_run / "best/policy")


def test_a_damaged_best_policy_is_a_usage_error(fused_run, tmp_path):
    run_dir = copy_of(fused_run, tmp_path)
    (run_dir / "best" / "manifest-0.json").write_text("{")
    with pytest.raises(qiln.UsageError, match="Choose another --checkpoint"):
        qiln.load_policy(run_dir, "best")
