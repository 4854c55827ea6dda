"""A run that stops and continues is the run that never stopped."""

import collections
import re
import shutil

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import qiln
from qiln.runs.checkpoint import write_checkpoint
from qiln.runs.folder import RunFolder
from tests.support.runs import command, reproducible_lines, train, train_command
from tests.support.training import (
    HOST,
    assert_same_arrays,
    assert_same_run,
    checkpoint_steps,
    contents,
    copy_of,
    saved_state,
    train_until_killed,
)

ONE_ENV = HOST | {"num_envs": 1, "epsilon_end": 0.1, "epsilon_steps": 1_000, "eval_episodes": 0}
NO_STEADY_REPLAY = dict.fromkeys(["replay_capacity", "warmup_steps", "steps_per_update"])
PATHS = [("fused_run", {}), ("host_run", HOST)]


def cut_short(checkpoint):
    file = max((checkpoint / "learner").rglob("*"), key=lambda x: x.is_file() and x.stat().st_size)
    file.write_bytes(file.read_bytes()[:100])


def compiled_names(caplog):
    """How often each of qiln's functions was compiled. JAX's own are, once for each shape."""
    names = re.findall(r"Compiling jit\((\w+)\)", caplog.text)
    caplog.clear()
    own = [x for x in names if not any(hasattr(m, x.strip("_")) for m in (jax.lax, jax.numpy))]
    return collections.Counter(own)


@pytest.mark.parametrize(
    ("reference", "flags"), [pytest.param(*PATHS[0], marks=pytest.mark.slow), PATHS[1]]
)
def test_each_function_compiles_once_and_the_same_seed_gives_the_same_bits(
    reference, flags, request, tmp_path, caplog, own_programs
):
    with jax.log_compiles():
        train(tmp_path, lambda line: line["step"] == 200, checkpoint_every=100, **flags)
        before = compiled_names(caplog)
        train(tmp_path, **flags)
        after = compiled_names(caplog)
    twice = {"_join_words", "_split_words"}  # The host driver packs two halves of its state.
    for counts in (before, after):
        assert counts and counts == {name: 1 + (name in twice) for name in counts}
    assert_same_run(tmp_path, request.getfixturevalue(reference))


@pytest.mark.usefixtures("shared_random_play")
class TestExactResume:
    @pytest.mark.parametrize(("reference", "flags"), PATHS)
    def test_kills_in_and_after_the_warm_up_change_nothing(
        self, reference, flags, request, tmp_path
    ):
        # Each checkpoint lies between two log lines, so it holds partial sums.
        train_until_killed(tmp_path, 28, checkpoint_every=20, log_every=28, **flags)
        train_until_killed(tmp_path, 300, checkpoint_every=128, **flags)
        assert checkpoint_steps(tmp_path) == [20, 128, 256]
        assert command("train", f"--run_dir={tmp_path}").status == 0
        assert_same_run(tmp_path, request.getfixturevalue(reference))

    def test_another_seed_gives_other_weights(self, fused_run, tmp_path):
        train(tmp_path, seed=1)
        with pytest.raises(AssertionError):
            assert_same_arrays(saved_state(tmp_path), saved_state(fused_run), "policy")

    @pytest.mark.parametrize(("reference", "flags"), PATHS)
    def test_periods_change_no_learned_bit(self, reference, flags, request, tmp_path):
        train(tmp_path, log_every=28, eval_every=90, checkpoint_every=0, **flags)
        found, expected = saved_state(tmp_path), saved_state(request.getfixturevalue(reference))
        for part in ("policy", "learner", "replay", "envs"):
            assert_same_arrays(found, expected, part)
        evaluated = [line["step"] for line in reproducible_lines(tmp_path) if "eval/return" in line]
        assert evaluated == [92, 184, 276, 368, 400]

    def test_raising_total_steps_gives_the_longer_run(self, fused_run, tmp_path):
        train(tmp_path, total_steps=250)
        assert checkpoint_steps(tmp_path) == [252]
        train(tmp_path)
        assert_same_arrays(saved_state(tmp_path), saved_state(fused_run), "policy")

    def test_a_saved_step_whose_line_was_lost_is_logged(self, fused_run, tmp_path):
        run_dir = copy_of(fused_run, tmp_path)
        log = run_dir / "metrics.jsonl"
        log.write_bytes(log.read_bytes()[:-20])
        train(run_dir)
        assert_same_run(run_dir, fused_run)

    def test_schedules_go_on_where_they_stopped(self, tmp_path):
        train(tmp_path, total_steps=500, **ONE_ENV)
        lines = train(tmp_path, total_steps=501, **ONE_ENV).metrics
        epsilons = {line["step"]: line["actor/epsilon"] for line in lines}
        assert [epsilons[500], epsilons[501]] == pytest.approx([0.55, 0.5491])
        # The actor's own epsilon, from the entropy of its one choice at step 500.
        other = 0.55 / 2
        entropy = -other * np.log(other) - (1 - other) * np.log(1 - other)
        assert lines[-1]["actor/entropy"] == pytest.approx(entropy, rel=1e-5)

    def test_both_logs_show_each_step_once(self, tmp_path):
        flags = ONE_ENV | {"log_every": 10, "checkpoint_every": 100, "total_steps": 200}
        train_until_killed(tmp_path, 150, **flags)
        lines = train(tmp_path, **flags).metrics
        events = EventAccumulator(str(tmp_path), size_guidance={"tensors": 0}).Reload()
        shown = [event.step for event in events.Tensors("actor/epsilon")]
        assert shown == [line["step"] for line in lines] == list(range(10, 201, 10))

    def test_counts_stay_right_past_two_to_the_31(self, fused_run, tmp_path):
        run_dir, start = copy_of(fused_run, tmp_path), 2**31 - 48
        checkpoint = RunFolder(run_dir).checkpoints.open(400)
        items = {name: checkpoint.read(name) for name in checkpoint.items}
        items["learner"]["agent/clock/low"] = np.array(start // 4, np.uint32)
        record = checkpoint.record | {"step": start, "updates": 2**31 - 5}
        write_checkpoint(run_dir / "checkpoints" / str(start), record, items.items())

        train(run_dir, total_steps=start + 100, log_every=0)
        last = train(run_dir, total_steps=start + 200, log_every=0).metrics[-1]
        assert (last["step"], last["learner/updates"]) == (start + 200, 2**31 - 5 + 50)
        assert last["actor/epsilon"] == pytest.approx(0.02)
        assert last["actor/entropy"] == pytest.approx(-0.01 * np.log(0.01) - 0.99 * np.log(0.99))
        assert checkpoint_steps(run_dir)[-3:] == [start, start + 100, start + 200]
        assert saved_state(run_dir)["learner/agent/clock/low"] == (start + 200) // 4


@pytest.mark.usefixtures("shared_random_play")
class TestDamage:
    def test_the_checkpoint_before_a_damaged_one_is_used(self, fused_run, tmp_path):
        run_dir = copy_of(fused_run, tmp_path)
        cut_short(run_dir / "checkpoints" / "400")
        outcome = train_command(run_dir, quiet=False)
        assert outcome.status == 0
        assert re.search(r"Warning: .*400 is damaged", outcome.stderr)
        assert "Continuing from step 300" in outcome.stderr
        assert_same_run(run_dir, fused_run)

    def test_with_no_sound_checkpoint_nothing_starts(self, fused_run, tmp_path):
        run_dir = copy_of(fused_run, tmp_path)
        for checkpoint in (run_dir / "checkpoints").iterdir():
            cut_short(checkpoint)
        before, outcome = contents(run_dir), train_command(run_dir, total_steps=500)
        assert outcome.status == 2 and "Every checkpoint" in outcome.stderr
        assert contents(run_dir) == before

    def test_a_run_killed_before_its_first_checkpoint_starts_again(self, fused_run, tmp_path):
        train_until_killed(tmp_path, 200)
        outcome = train_command(tmp_path)
        assert outcome.status == 0 and "starts again" in outcome.stderr
        assert_same_run(tmp_path, fused_run)

    @pytest.mark.parametrize("written", [[], ["spec.json"], ["spec.json", "config.flags"]])
    def test_a_run_killed_as_it_makes_its_folder_starts_again(self, written, fused_run, tmp_path):
        (tmp_path / ".lock").touch()
        (tmp_path / ".partial-0badc0de.flags").write_text("--agent=d")
        for name in written:
            shutil.copy(fused_run / name, tmp_path)
        assert train_command(tmp_path).status == 0
        assert_same_run(tmp_path, fused_run)


@pytest.mark.usefixtures("shared_random_play")
@pytest.mark.parametrize("name", ["../out", "my run", "~/x"])
def test_a_folder_of_any_name_saves_moves_continues_and_loads(
    name, fused_run, tmp_path, monkeypatch
):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    first = train(name, lambda line: True).run_dir
    assert first.resolve().is_relative_to(tmp_path.resolve()) and "~" not in first.parts
    first.rename(f"{first} moved")
    train(f"{name} moved")
    assert_same_run(f"{first} moved", fused_run)
    found, expected = (qiln.load_policy(run).params for run in (f"{name} moved", fused_run))
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(
            {"env": "ALE/Breakout-v5", "num_envs": 2, "batch_size": 2, "steps_per_update": 32},
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            {"env": "LunarLander-v3", "num_envs": 2, "total_steps": 600}, marks=pytest.mark.thorough
        ),
        {"env": "CartPole-v1", "agent": "r2d2", "core_size": 4, "sequence_length": 4},
        {"agent": "pqn", "num_envs": 2} | NO_STEADY_REPLAY,
    ],
    ids=["atari", "box2d", "recurrent", "rollout"],
)
@pytest.mark.usefixtures("shared_random_play")
def test_other_environments_and_agents_resume_exactly(flags, tmp_path, caplog):
    flags = flags | {"eval_episodes": 0}
    train(tmp_path / "whole", **flags)
    train_until_killed(tmp_path / "cut", 300, checkpoint_every=268, **flags)
    train(tmp_path / "cut", **flags)
    assert "did not repeat" not in caplog.text
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.usefixtures("shared_random_play")
def test_episodes_that_do_not_repeat_are_cut_off_with_one_warning(tmp_path, caplog):
    flags = {"env": "tests.support.host_envs:Faulty", "env_kwargs": {"fault": "unseeded"}}
    train(tmp_path, total_steps=204, eval_episodes=0, **flags)
    lines = train(tmp_path, eval_episodes=0, **flags).metrics
    assert caplog.text.count("4 of 4 environments did not repeat") == 1
    assert {line.get("train/episode_length", 3) for line in lines} == {3}
    assert lines[-1]["step"] == 400
