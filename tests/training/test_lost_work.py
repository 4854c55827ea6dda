"""Nothing in a run's folder is deleted or overwritten on a guess."""

import os
import shutil
import sys
from pathlib import Path

import gymnasium
import pytest

import qiln
from tests.support.runs import reproducible_lines, train, train_command
from tests.support.training import (
    assert_same_arrays,
    assert_same_run,
    checkpoint_steps,
    contents,
    copy_of,
    saved_state,
    train_until_killed,
)

pytestmark = pytest.mark.usefixtures("shared_random_play")


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def dangle(path):
    remove(path)
    path.symlink_to(path.with_name("unmounted"))


def empty(path):
    remove(path)
    path.mkdir()


def delete_replay(checkpoint):
    for folder in checkpoint.glob("replay*"):
        remove(folder)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("checkpoints", dangle),
        ("checkpoints", remove),
        ("checkpoints", empty),
        ("checkpoints/400", dangle),
        ("checkpoints/400/policy/arrays.json", dangle),
        ("checkpoints/400/manifest-0.json", empty),
        ("best", dangle),
        ("metrics.jsonl", dangle),
        ("config.flags", dangle),
    ],
)
@pytest.mark.parametrize("total_steps", [400, 500])
def test_what_cannot_be_read_is_refused(name, damage, total_steps, fused_run, tmp_path):
    run_dir = copy_of(fused_run, tmp_path)
    damage(run_dir / name)
    before, outcome = contents(run_dir), train_command(run_dir, total_steps=total_steps)
    assert outcome.status == 2 and str(run_dir / name) in outcome.stderr
    assert contents(run_dir) == before


def test_a_closed_folder_of_checkpoints_is_refused(fused_run, tmp_path, monkeypatch):
    def closed(function):
        def wrapper(path="."):
            if str(path).endswith("checkpoints"):
                raise PermissionError(13, "Permission denied")
            return function(path)

        return wrapper

    run_dir = copy_of(fused_run, tmp_path)
    with monkeypatch.context() as patch:
        for name in ("listdir", "scandir"):
            patch.setattr(os, name, closed(getattr(os, name)))
        outcome = train_command(run_dir)
    assert outcome.status == 2 and "Permission denied" in outcome.stderr
    assert contents(run_dir) == contents(fused_run)


def test_an_unfinished_run_that_lost_its_checkpoints_is_refused(tmp_path):
    train_until_killed(tmp_path, 300, checkpoint_every=100)
    remove(tmp_path / "checkpoints")
    before, outcome = contents(tmp_path), train_command(tmp_path)
    assert outcome.status == 2 and "trained to step 300" in outcome.stderr
    assert contents(tmp_path) == before


def test_starting_again_keeps_the_log_and_the_best_policy(tmp_path):
    train_until_killed(tmp_path, 200, eval_every=200)
    log, best = (tmp_path / "metrics.jsonl").read_bytes(), contents(tmp_path / "best")
    train(tmp_path, eval_every=200)
    assert (tmp_path / "metrics.jsonl.set_aside").read_bytes() == log
    assert contents(tmp_path / "best.set_aside") == best


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["seed_1", pytest.param("seed_1/checkpoints", marks=pytest.mark.thorough)]
)
def test_a_seed_that_cannot_be_read_does_not_train_again(name, tmp_path):
    train(tmp_path, num_seeds=2)
    dangle(tmp_path / name)
    before, outcome = contents(tmp_path), train_command(tmp_path, num_seeds=2)
    assert outcome.status == 2 and f"Cannot read {tmp_path / name}" in outcome.stderr
    assert contents(tmp_path) == before


class TestLostReplay:
    def test_a_finished_run_needs_none(self, fused_run, tmp_path):
        run_dir = copy_of(fused_run, tmp_path)
        delete_replay(run_dir / "checkpoints/400")
        before, outcome = contents(run_dir), train_command(run_dir)
        assert outcome.status == 0 and "--save_replay=false" in outcome.stderr
        assert contents(run_dir) == before

    def test_going_back_for_it_keeps_the_newer_weights(self, fused_run, tmp_path):
        run_dir = copy_of(fused_run, tmp_path / "damaged")
        (run_dir / "checkpoints/400/replay/arrays.json").write_text("x")
        newest = contents(run_dir / "checkpoints/400")
        train(run_dir, total_steps=500)
        assert contents(run_dir / "checkpoints/400.set_aside") == newest
        intact = train(copy_of(fused_run, tmp_path), total_steps=500).run_dir
        assert_same_arrays(saved_state(run_dir), saved_state(intact))

    def test_the_error_says_how_to_go_on_without_it(self, fused_run, tmp_path):
        run_dir = copy_of(fused_run, tmp_path)
        for checkpoint in (run_dir / "checkpoints").iterdir():
            delete_replay(checkpoint)
        before, outcome = contents(run_dir), train_command(run_dir, total_steps=500)
        assert outcome.status == 2 and "--save_replay=false" in outcome.stderr
        assert contents(run_dir) == before

        outcome = train_command(run_dir, total_steps=500, save_replay=False, quiet=False)
        assert outcome.status == 0 and "Continuing from step 400" in outcome.stderr
        assert reproducible_lines(run_dir)[:-1] == reproducible_lines(fused_run)
        assert checkpoint_steps(run_dir) == [100, 200, 300, 400, 500]


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names of any bytes")
class TestPaths:
    def test_a_backslash_is_part_of_the_name(self, fused_run, tmp_path):
        train(tmp_path / "runs\\x", lambda line: True)
        train(tmp_path / "runs\\x")
        assert [path.name for path in tmp_path.iterdir()] == ["runs\\x"]
        assert_same_run(tmp_path / "runs\\x", fused_run)

    def test_a_path_that_is_not_utf_8_is_refused(self, tmp_path):
        outcome = train_command(tmp_path / os.fsdecode(b"caf\xe9"))
        assert outcome.status == 2 and "UTF-8" in outcome.stderr
        assert not list(tmp_path.iterdir())


def wandering_env(to):
    os.chdir(to)
    return gymnasium.make("CartPole-v1")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["run", pytest.param("", marks=pytest.mark.thorough)], ids=["named", "default"]
)
def test_a_run_stays_where_it_began_when_the_environment_moves(name, tmp_path, monkeypatch):
    for folder in ("here", "there"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "here")
    result = train(name, env=wandering_env, env_kwargs={"to": str(tmp_path / "there")})
    assert result.score and result.run_dir.is_relative_to(tmp_path / "here")
    assert qiln.load_policy(result.run_dir) and not list((tmp_path / "there").iterdir())


def test_a_relative_folder_comes_back_as_it_was_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = train("run", total_steps=4)
    assert result.run_dir == result.seeds[0].run_dir == Path("run")
