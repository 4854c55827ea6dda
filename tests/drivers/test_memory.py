import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import psutil
import pytest

from qiln.drivers.fused import FusedDriver
from qiln.drivers.memory import refuse_oversized_run
from qiln.errors import UsageError
from qiln.processes import limits
from tests.support.runs import command, train_command

GB = 10**9


def driver_on_cards(ring_bytes, cards=1, platform="gpu"):
    """Cards of 12 GB, of which JAX has taken 9 and uses 1."""
    stats = {"bytes_limit": 9 * GB, "bytes_in_use": GB}
    devices = [SimpleNamespace(platform=platform, memory_stats=lambda: stats)] * cards
    ring = jax.ShapeDtypeStruct((ring_bytes,), "uint8")
    agent = SimpleNamespace(replay=ring, rings=[ring], learner=None)
    q = SimpleNamespace(settings=SimpleNamespace(batch_size=0, sequence_length=1))
    return SimpleNamespace(
        layout=SimpleNamespace(mesh=SimpleNamespace(local_devices=devices), num_seeds=1),
        shapes=SimpleNamespace(agent=agent),
        agent=SimpleNamespace(replay=SimpleNamespace(rows=1), num_envs=8, q=q, logged=None),
    )


@pytest.mark.parametrize(
    ("ring_gb", "platform", "variable", "has_hint"),
    [
        (10, "gpu", None, True),
        (11, "gpu", None, False),  # 95% of the card would not do either.
        (10, "gpu", "0.75", False),
        (10, "tpu", None, False),
    ],
)
def test_the_hint_comes_only_where_the_default_share_is_the_cause(
    ring_gb, platform, variable, has_hint, monkeypatch
):
    monkeypatch.delenv("XLA_CLIENT_MEM_FRACTION", raising=False)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", variable or "")
    with pytest.raises(UsageError, match=f"need {ring_gb * GB:,} bytes.* 8,000,000,000") as refusal:
        refuse_oversized_run(driver_on_cards(ring_gb * GB, platform=platform))
    assert ("set XLA_CLIENT_MEM_FRACTION=" in str(refusal.value)) == has_hint


@pytest.mark.parametrize(("network_gb", "flag"), [(7, "--replay_capacity"), (9, "--hidden_sizes")])
def test_the_advice_names_replay_only_if_a_smaller_one_would_fit(network_gb, flag):
    driver = driver_on_cards(2 * GB)
    driver.shapes.agent.learner = jax.ShapeDtypeStruct((network_gb * GB,), "uint8")
    with pytest.raises(UsageError) as refusal:
        refuse_oversized_run(driver)
    assert re.findall(r"Lower (--\w+)", str(refusal.value)) == [flag]


def test_the_ring_is_spread_over_the_cards():
    refuse_oversized_run(driver_on_cards(16 * GB, cards=2))
    with pytest.raises(UsageError, match="16,000,000,000"):
        refuse_oversized_run(driver_on_cards(16 * GB + 1, cards=2))


@pytest.mark.parametrize("capacity", [2**31, 10**13])
def test_more_slots_than_can_be_counted_are_refused(capacity, tmp_path):
    status, _, error = train_command(tmp_path / "run", replay_capacity=capacity)
    assert status == 2 and "--replay_capacity must be at most 2,147,483,647" in error
    assert not (tmp_path / "run").exists()


def test_too_many_atari_frames_are_refused_before_any_allocation(tmp_path):
    pytest.importorskip("ale_py")
    run_dir, capacity = tmp_path / "run", 2 * 10**9
    status, _, error = command(
        "train", "--env=ALE/Pong-v5", f"--replay_capacity={capacity}", f"--run_dir={run_dir}"
    )
    assert status == 2 and "--replay_capacity" in error and not run_dir.exists()
    needed = re.search(r"need ([\d,]+) bytes .* and [\d,]+ .* are free", error)[1]
    assert 84 * 84 <= int(needed.replace(",", "")) / capacity <= 7_200  # Bytes stay bytes.


MB = 10**6
CGROUPS = {
    "version 2": (
        "0::/job/step",
        {
            "job/step/memory.max": "max",
            "job/memory.max": 30 * MB,
            "job/memory.current": 25 * MB,
            "job/memory.stat": f"anon {10 * MB}\nactive_file {5 * MB}\ninactive_file {10 * MB}",
        },
    ),
    "version 1, in a container that sees its own group as the root": (
        "5:cpu,cpuacct:/\n4:memory:/docker/abc",
        {
            "memory/memory.limit_in_bytes": 30 * MB,
            "memory/memory.usage_in_bytes": 25 * MB,
            "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {15 * MB}",
        },
    ),
}


@pytest.mark.parametrize(("groups", "files"), CGROUPS.values(), ids=CGROUPS)
def test_the_memory_limit_of_a_container_or_job_counts(groups, files, tmp_path, monkeypatch):
    for name, content in {"own": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    refuse_oversized_run(driver_on_cards(20 * MB, platform="cpu"))
    with pytest.raises(UsageError, match=r"and 20,000,000 .* container or job"):
        refuse_oversized_run(driver_on_cards(21 * MB, platform="cpu"))


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="needs a limit on address space")
def test_the_limit_on_address_space_counts(monkeypatch):
    limit = psutil.Process().memory_info().vms + 50 * MB
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (limit, limit))
    with pytest.raises(UsageError, match="ulimit"):
        refuse_oversized_run(driver_on_cards(200 * MB, platform="cpu"))


@pytest.mark.slow
def test_a_batch_that_needs_terabytes_is_refused(tmp_path):
    sizes = {"batch_size": 2**20, "replay_capacity": 2**25, "hidden_sizes": 2**16}
    outcome = train_command(tmp_path / "run", sequence_length=16, **sizes)
    assert outcome.status == 2 and re.search("TB.*Lower --batch_size", outcome.stderr)
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("shared_random_play")
def test_running_out_of_memory_later_gets_a_short_error(tmp_path, monkeypatch):
    monkeypatch.setattr(
        FusedDriver, "advance", lambda *_: jnp.zeros((2**28, 2**28)).block_until_ready()
    )
    outcome = train_command(tmp_path)
    assert outcome.status == 1 and "Lower --batch_size" in outcome.stderr
    assert len(outcome.stderr) < 400, outcome.stderr
