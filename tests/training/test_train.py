"""What a run logs and says, and training from Python."""

import re

import flax.linen as nn
import gymnasium
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import qiln
from qiln.runs.folder import RunFolder
from tests.support.host_envs import Counter
from tests.support.runs import ROOT, command, reproducible_lines, tiny, train, train_command
from tests.support.training import assert_same_run, checkpoint_steps

pytestmark = pytest.mark.usefixtures("shared_random_play")

SPREAD_OUT = ["learner/q", "learner/td_error", "replay/priority"]
OBSERVATION = [1.0, 0.5]


class Torso(nn.Module):
    width: int = 3

    @nn.compact
    def __call__(self, x):
        return jnp.tanh(nn.Dense(self.width)(x))


def constant_term(transition):
    return 7.0 + 0 * transition.now.online.sum()


def test_the_log_holds_the_promised_tags_and_the_manual_lists_them(fused_run):
    lines = RunFolder(fused_run).read_metrics()
    tags = {tag for line in lines for tag in line} - {"step"}
    assert tags >= {
        *("train/return", "train/episode_length", "eval/return", "actor/epsilon", "replay/size"),
        *("learner/loss", "learner/updates", "learner/grad_norm", "learner/explained_variance"),
        *(f"{tag}_{what}" for tag in SPREAD_OUT for what in ("mean", "std", "min", "max")),
        "time/steps_per_second",
    }
    manual = (ROOT / "docs" / "runs.md").read_text(encoding="utf-8")
    stems = {re.sub(r"(_mean|_std|_min|_max|(?<=/)\d+)$", "", tag) for tag in tags}
    assert not {stem for stem in stems if f"`{stem}" not in manual}


def test_counts_in_the_log_follow_from_the_settings(fused_run):
    lines = reproducible_lines(fused_run)
    assert [line["step"] for line in lines] == [100, 200, 300, 400]
    assert [line["learner/updates"] for line in lines] == [17, 42, 67, 92]
    assert [line["replay/size"] for line in lines] == [100, 200, 256, 256]
    assert ["eval/return" in line for line in lines] == [False, False, False, True]
    # CartPole pays 1 a step.
    assert all(line.get("train/return") == line.get("train/episode_length") for line in lines)


def test_tensorboard_has_the_same_scalars_with_histograms_and_settings(fused_run):
    events = EventAccumulator(str(fused_run), size_guidance={"tensors": 0}).Reload()
    for line in RunFolder(fused_run).read_metrics():
        for tag in line.keys() - {"step"}:
            (event,) = (one for one in events.Tensors(tag) if one.step == line["step"])
            assert event.tensor_proto.float_val == pytest.approx([line[tag]], rel=1e-6)
    assert set(events.PluginTagToContent("histograms")) == set(SPREAD_OUT)
    (tag,) = events.PluginTagToContent("text")
    assert b"--batch_size=16" in events.Tensors(tag)[0].tensor_proto.string_val[0]


def test_a_run_says_what_it_will_do_and_how_to_see_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = train_command("", quiet=False)
    assert (outcome.status, outcome.stdout) == (0, "")
    run_dir = next((tmp_path / "runs").iterdir()).relative_to(tmp_path)
    score = reproducible_lines(run_dir)[-1]["eval/return"]
    for words in (
        f"{run_dir}: 400 steps, seed 0",
        "dqn: scalar value model",
        f"{4 * 16 + 16 + 16 * 2 + 2} parameters",
        "prioritized, 256 steps",
        "step 400 of 400",
        f"Final return: {score:g}",
        f"--logdir={run_dir}",
        f"eval --run_dir={run_dir}",
    ):
        assert words in outcome.stderr
    train_command("")
    assert len(list((tmp_path / "runs").iterdir())) == 2


def test_a_warm_up_longer_than_the_run_is_only_a_warning(tmp_path):
    outcome = train_command(tmp_path, total_steps=10)
    assert outcome.status == 0 and "--warmup_steps=32 is longer than the run" in outcome.stderr
    (line,) = reproducible_lines(tmp_path)
    assert (line["step"], line["learner/updates"]) == (12, 0) and "learner/loss" not in line


def test_a_callback_stops_the_run_and_a_second_call_finishes_it(fused_run, tmp_path):
    config, seen = qiln.Config(**tiny(tmp_path)), []
    first = qiln.train(config, lambda line: seen.append(line) or line["step"] == 200)
    assert checkpoint_steps(tmp_path) == [200]
    second = qiln.train(config)
    assert_same_run(tmp_path, fused_run)

    assert seen == [line | {"seed": 0} for line in first.metrics]
    assert first.stopped and not second.stopped
    assert (first.score, second.score) == (None, second.metrics[-1]["eval/return"])
    values = [policy.q_values(np.ones(4)) for policy in (first.policy, second.policy)]
    assert np.array_equal(values[0], qiln.load_policy(fused_run, 200).q_values(np.ones(4)))
    assert not np.array_equal(*values)


@pytest.mark.slow
def test_objects_without_an_import_path_train_load_and_continue(tmp_path):
    class LocalTorso(Torso):
        """A module's own class would be stored by its path, with a flag for each field."""

    objects = {
        "env": lambda: gymnasium.wrappers.TimeLimit(Counter(length=9), 4),
        "torso": LocalTorso(width=5),
        "extra_loss": lambda transition: constant_term(transition),
        "optimizer": optax.set_to_zero(),
    }
    result = train(tmp_path, total_steps=100, normalize="bounds", **objects)
    line, values = result.metrics[-1], result.policy.q_values(OBSERVATION)
    assert line["train/episode_length"] == 4
    assert 7 in [x for tag, x in line.items() if tag.startswith("learner/loss_")]
    assert result.policy.act(OBSERVATION) in (-1, 0, 1)

    with pytest.raises(qiln.UsageError, match=r"torso was <object LocalTorso>"):
        qiln.load_policy(tmp_path)
    outcome = command("train", f"--run_dir={tmp_path}", "--total_steps=200")
    assert outcome.status == 2 and "Pass it again from Python" in outcome.stderr

    qiln.train(qiln.Config(run_dir=tmp_path, total_steps=200, quiet=True, **objects))
    assert checkpoint_steps(tmp_path) == [100, 200]
    # This optimizer moves nothing.
    assert np.array_equal(qiln.load_policy(tmp_path, **objects).q_values(OBSERVATION), values)
    with pytest.raises(qiln.UsageError, match="cannot change --width from 5 to 6"):
        qiln.load_policy(tmp_path, torso=LocalTorso(width=6))


@pytest.mark.thorough
def test_objects_with_an_import_path_need_not_be_passed_again(tmp_path):
    result = train(tmp_path, total_steps=100, env=Counter, torso=Torso, extra_loss=constant_term)
    assert RunFolder(tmp_path).read_flags()["torso"] == f"{__name__}:Torso"
    values = qiln.load_policy(tmp_path).q_values(OBSERVATION)
    assert np.array_equal(values, result.policy.q_values(OBSERVATION))
    assert command("train", f"--run_dir={tmp_path}", "--total_steps=200").status == 0
    assert checkpoint_steps(tmp_path) == [100, 200]


@pytest.mark.slow
def test_a_profile_is_written_and_changes_no_bit(fused_run, tmp_path):
    train(tmp_path, profile=True)
    assert list(tmp_path.glob("plugins/profile/*/perfetto_trace.json.gz"))
    assert_same_run(tmp_path, fused_run)
