"""Signals and faults stop a run, and leave it ready to continue."""

import errno
import re
import signal
import time

import numpy as np
import psutil
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import qiln
from qiln.drivers.fused import FusedDriver
from qiln.drivers.host import HostDriver
from qiln.runs import checkpoint
from qiln.runs.lock import lock_run
from qiln.training import loop
from tests.support.runs import TASKS, as_flags, reproducible_lines, tiny, train, train_command
from tests.support.training import (
    HOST,
    assert_same_run,
    checkpoint_steps,
    child_processes,
    contents,
    copy_of,
    poison_weights,
    saved_state,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("shared_random_play")


def assert_finite(run_dir):
    for name, array in saved_state(run_dir).items():
        assert np.isfinite(array).all(), name


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_a_signal_saves_logs_no_extra_line_and_sets_the_status(
    name, fused_run, tmp_path, monkeypatch
):
    if (number := getattr(signal, name, None)) is None:
        pytest.skip(f"This system has no {name}.")
    advance, handler, done = FusedDriver.advance, signal.getsignal(number), []

    def advance_with_signal(driver, state, schedule, rounds):
        if sum(done) == 25:
            signal.raise_signal(number)
        done.append(rounds)
        return advance(driver, state, schedule, rounds)

    monkeypatch.setattr(loop, "_CHUNK_SECONDS", 0)  # A round at a time.
    monkeypatch.setattr(FusedDriver, "advance", advance_with_signal)
    outcome = train_command(tmp_path)
    assert outcome.status == 128 + number and "The run is saved" in outcome.stderr
    assert checkpoint_steps(tmp_path) == [104]
    assert [line["step"] for line in reproducible_lines(tmp_path)] == [100]
    assert signal.getsignal(number) == handler
    assert train_command(tmp_path).status == 0
    assert_same_run(tmp_path, fused_run)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("reward", "Environment 0 gave a wrong step: the environment's reward was not finite"),
        ("observation", "wrong step: the environment's observation was not finite"),
        ("crash", "gearbox"),
    ],
)
def test_a_faulty_environment_stops_the_run_with_its_cause(
    fault, message, host_run, tmp_path, monkeypatch
):
    advance, step, done = HostDriver.advance, CartPoleEnv.step, []

    def faulty_step(env, action):
        if fault == "crash":
            raise KeyError("gearbox")
        observation, reward, *rest = step(env, action)
        bad_reward, bad_observation = (np.nan, 1) if fault == "reward" else (reward, np.inf)
        return observation * bad_observation, bad_reward, *rest

    def advance_to_fault(driver, state, schedule, rounds):
        if sum(done) == 60 - 1:
            patch.setattr(CartPoleEnv, "step", faulty_step)
        done.append(rounds)
        return advance(driver, state, schedule, rounds)

    with monkeypatch.context() as patch:
        patch.setattr(HostDriver, "advance", advance_to_fault)
        outcome = train_command(tmp_path, checkpoint_every=236, **HOST)
    assert outcome.status == 1 and message in outcome.stderr
    assert checkpoint_steps(tmp_path) == [236, 240] and "saved at step 240" in outcome.stderr
    assert_finite(tmp_path)
    assert train_command(tmp_path, **HOST).status == 0
    assert_same_run(tmp_path, host_run)


def test_a_loss_that_is_not_finite_never_reaches_a_checkpoint(tmp_path, monkeypatch):
    poison_weights(monkeypatch, after_rounds=50)
    outcome = train_command(tmp_path, checkpoint_every=100)
    assert outcome.status == 1
    assert "At step 204 of seed 0, the loss or its gradient was not finite" in outcome.stderr
    assert checkpoint_steps(tmp_path) == [100, 200]
    assert_finite(tmp_path)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_fails_leaves_the_last_checkpoint_whole(code, fused_run, tmp_path, monkeypatch):
    write_item = checkpoint.write_item

    def write_until_full(folder, arrays):
        if folder.parent.name.startswith("200") and folder.name.startswith("replay"):
            raise OSError(code, errno.errorcode[code])
        return write_item(folder, arrays)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "write_item", write_until_full)
        outcome = train_command(tmp_path, checkpoint_every=100)
    assert outcome.status == 1 and errno.errorcode[code] in outcome.stderr
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["100"]
    assert train_command(tmp_path).status == 0
    assert_same_run(tmp_path, fused_run)


def test_a_callback_that_raises_loses_no_training(fused_run, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, lambda line: 1 / (line["step"] - 200) is None)
    assert checkpoint_steps(tmp_path) == [200]
    train(tmp_path)
    assert_same_run(tmp_path, fused_run)


@pytest.mark.parametrize("error", [qiln.RunError, OSError])
def test_a_failed_last_evaluation_says_that_the_run_is_saved(error, tmp_path, monkeypatch):
    def fail(*_):
        raise error("The server is down.")

    monkeypatch.setattr(loop.LineLogger, "_evaluate", fail)
    with pytest.raises(error, match=r"server is down.\nThe run is saved at step 400"):
        train(tmp_path, eval_every=0)
    assert checkpoint_steps(tmp_path) == [400]


def test_a_folder_in_use_is_refused(fused_run, tmp_path):
    run_dir = copy_of(fused_run, tmp_path)
    with lock_run(run_dir):
        outcome = train_command(run_dir, total_steps=500)
    assert outcome.status == 2 and "Another process is training" in outcome.stderr
    assert contents(run_dir) == contents(fused_run)


@pytest.mark.slow
def test_a_device_environment_that_pays_nan_stops_the_run(tmp_path):
    flags = {"env": f"{TASKS}Poisoned", "env_kwargs": {"step": 1_100}, "total_steps": 8_000}
    with pytest.raises(qiln.RunError, match=r"At step 4,400 .* reward was not finite"):
        train(tmp_path, checkpoint_every=2_000, restart_steps=0, **flags)
    assert checkpoint_steps(tmp_path) == [2_000, 4_000]
    assert_finite(tmp_path)


@pytest.mark.thorough
def test_a_dead_worker_stops_the_run_and_leaves_no_child(tmp_path):
    before = child_processes()
    flags = {"env": "tests.support.host_envs:Faulty", "num_workers": 2, "steps_per_update": 64}
    outcome = train_command(
        tmp_path, '--env_kwargs={"fault": "die", "after": 1100}', "--checkpoint_every=4000",
        total_steps=8_000, **flags,
    )  # fmt: skip
    assert outcome.status == 1 and re.search("(?i)worker", outcome.stderr)
    periodic, last = checkpoint_steps(tmp_path)
    assert periodic == 4_000 and last > 4_400
    assert child_processes() <= before


@pytest.mark.slow
def test_a_killed_process_leaves_no_worker_and_no_lock(tmp_path, launch):
    flags = tiny(tmp_path, num_workers=2, total_steps=10**9, checkpoint_every=1_000, **HOST)
    process = launch("-m", "qiln", "train", *as_flags(flags))
    wait_until(lambda: checkpoint_steps(tmp_path), process)
    assert train_command(tmp_path, **HOST).status == 2

    workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    assert len(workers) >= 2
    deadline = time.monotonic() + 60
    while any(map(is_alive, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    step = checkpoint_steps(tmp_path)[-1]
    assert train_command(tmp_path, total_steps=step + 4, num_workers=0, **HOST).status == 0


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
