"""Several processes that train one run."""

import contextlib
import signal
import socket
import subprocess
from unittest import mock

import jax
import pytest
from jax._src.clusters import ClusterEnv

import qiln
from qiln.configs.run_settings import HardwareSettings
from qiln.drivers import cluster
from qiln.errors import RunError, UsageError
from tests.support.runs import as_flags, command, reproducible_lines, tiny, train, train_command
from tests.support.training import HOST, assert_same_run, checkpoint_steps, copy_of, wait_until


@pytest.fixture
def initialize(monkeypatch):
    """Stands in for JAX's connection and its search for a cluster."""
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock())
    monkeypatch.setattr(jax.config, "update", mock.Mock())
    search = mock.create_autospec(ClusterEnv.auto_detect_unset_distributed_params)
    monkeypatch.setattr(ClusterEnv, "auto_detect_unset_distributed_params", search)
    for name in ("JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    return jax.distributed.initialize


@pytest.fixture
def launch_pair(launch):
    def start(settings):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        flags = as_flags(settings | {"coordinator_address": address, "num_processes": 2})
        command = "-m", "qiln", "train", *flags
        return [launch(*command, f"--process_index={index}", devices=2) for index in (0, 1)]

    return start


def finish(processes, status=0):
    errors = [process.communicate(timeout=600)[1] for process in processes]
    assert [process.returncode for process in processes] == [status] * len(processes), errors
    return errors


def test_one_process_joins_nothing(initialize):
    cluster.join_cluster(HardwareSettings(), has_run_dir=True)
    initialize.assert_not_called()


def test_an_explicit_address_is_the_only_one_listened_on(initialize):
    address = "127.0.0.1:1234"
    settings = HardwareSettings(coordinator_address=address, num_processes=3, process_index=2)
    cluster.join_cluster(settings, has_run_dir=True)
    initialize.assert_called_once_with(
        address, 3, 2, cluster_detection_method="deactivate", coordinator_bind_address=address
    )


def test_detect_cluster_listens_on_a_given_address_alone(initialize):
    address = "127.0.0.1:1234"
    cluster.join_cluster(HardwareSettings(detect_cluster=True, coordinator_address=address), True)
    initialize.assert_called_once_with(address, coordinator_bind_address=address)
    with pytest.raises(UsageError, match="HOST:PORT"):
        cluster.join_cluster(HardwareSettings(detect_cluster=True, coordinator_address="x"), True)


@pytest.mark.parametrize(
    ("variables", "address", "bound"),
    [
        ({}, "127.0.0.1:1", "127.0.0.1:1"),
        ({"JAX_COORDINATOR_ADDRESS": "127.0.0.1:2"}, "127.0.0.1:2", "127.0.0.1:2"),
        ({"JAX_COORDINATOR_BIND_ADDRESS": "127.0.0.1:3"}, "127.0.0.1:1", "127.0.0.1:3"),
    ],
)
def test_detect_cluster_listens_only_where_jax_finds_it(
    variables, address, bound, initialize, monkeypatch
):
    ClusterEnv.auto_detect_unset_distributed_params.return_value = "127.0.0.1:1", 2, 0, [0]
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    cluster.join_cluster(HardwareSettings(detect_cluster=True), has_run_dir=True)
    initialize.assert_called_once_with(address, coordinator_bind_address=bound)


def test_detect_cluster_says_when_there_is_none(initialize):
    ClusterEnv.auto_detect_unset_distributed_params.return_value = (None,) * 4
    with pytest.raises(UsageError, match="found no cluster"):
        cluster.join_cluster(HardwareSettings(detect_cluster=True), has_run_dir=True)
    initialize.assert_not_called()


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "0"])
def test_an_address_that_means_every_interface_is_refused(host, initialize):
    settings = HardwareSettings(coordinator_address=f"{host}:1234", num_processes=2)
    with pytest.raises(UsageError, match="every interface"):
        cluster.join_cluster(settings, has_run_dir=True)
    initialize.assert_not_called()


@pytest.mark.parametrize(
    "flags",
    [
        ["--num_processes=2"],
        ["--process_index=1"],
        ["--coordinator_address=127.0.0.1:1234"],
        ["--coordinator_address=127.0.0.1", "--num_processes=2"],
        ["--coordinator_address=127.0.0.1:1234", "--num_processes=2", "--process_index=2"],
        ["--coordinator_address=127.0.0.1:1234", "--num_processes=2", "--run_dir="],
    ],
)
def test_an_incomplete_cluster_is_refused_before_connecting(flags, initialize, tmp_path):
    outcome = command("train", "--env=CartPole-v1", f"--run_dir={tmp_path}", *flags)
    assert outcome.status == 2 and "Several processes need" in outcome.stderr
    initialize.assert_not_called()


def test_only_a_failed_exchange_is_blamed_on_another_process(monkeypatch):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    with pytest.raises(RunError, match="Another process"), cluster.lost_peers_explained():
        raise ValueError("UNKNOWN: Gloo all-reduce failed: Connection closed by peer")
    with pytest.raises(ValueError, match="shapes"), cluster.lost_peers_explained():
        raise ValueError("Incompatible shapes")


@pytest.mark.usefixtures("shared_random_play")
def test_a_signal_to_another_process_counts_after_the_last_chunk(fused_run, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "largest", lambda _: [signal.SIGTERM])
    assert train_command(copy_of(fused_run, tmp_path)).status == 128 + signal.SIGTERM


@pytest.mark.slow
def test_two_processes_survive_a_kill_and_a_signal_and_one_takes_over(tmp_path, launch_pair):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    flags = HOST | {"num_devices": None, "checkpoint_every": 60, "total_steps": 10**9}
    leader, follower = launch_pair(tiny(cut, **flags))
    wait_until(lambda: checkpoint_steps(cut), leader, follower)
    follower.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        leader.wait(2)
    leader.kill()  # As a scheduler would. JAX may take 100 seconds to miss the other.
    leader.wait()

    killed_at = checkpoint_steps(cut)[-1]
    leader, follower = launch_pair(tiny(cut, **flags))
    wait_until(lambda: checkpoint_steps(cut)[-1] > killed_at, leader, follower)
    follower.send_signal(signal.SIGTERM)
    finish([leader, follower], status=128 + signal.SIGTERM)

    total = flags["total_steps"] = checkpoint_steps(cut)[-1] + 40
    for run_dir in (cut, whole):
        finish(launch_pair(tiny(run_dir, **flags)))
    assert_same_run(cut, whole)

    line = train(cut, total_steps=total + 4, **HOST).metrics[-1]
    assert line["replay/size"] == min(total + 4, 256)
    assert line["learner/updates"] == (total + 4 - 32) // 4


# Few and large updates, since each costs simulated devices several exchanges.
SHARDED_CARTPOLE = {
    "flagfile": "cartpole_dqn",
    "num_envs": 32,
    "batch_size": 256,
    "steps_per_update": 32,
    "target_period_updates": 25,
    "learning_rate": 3e-3,
    "learning_rate_steps": 64_000,
    "total_steps": 64_000,
}


@pytest.mark.learning
def test_four_devices_learn_cartpole(tmp_path):
    assert qiln.train(qiln.Config(**SHARDED_CARTPOLE, num_devices=4, run_dir=tmp_path)).score >= 475


@pytest.mark.learning
def test_two_processes_learn_cartpole(tmp_path, launch_pair):
    finish(launch_pair(SHARDED_CARTPOLE | {"run_dir": tmp_path}))
    assert reproducible_lines(tmp_path)[-1]["eval/return"] >= 475
