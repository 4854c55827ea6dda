import errno
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from qiln.errors import RunError, UsageError
from qiln.runs import checkpoint
from qiln.runs import checkpoint_manager as manager_module
from qiln.runs.checkpoint import Checkpoint, DamagedCheckpoint, checkpoint_exists, write_checkpoint
from qiln.runs.checkpoint_manager import CheckpointManager


def items(value, names=("state", "replay_0")):
    return [(name, {"x": np.array([value])}) for name in names]


def save(manager, *steps, keep=0, keep_replay=2):
    for step in steps:
        manager.save(step, {"step": step}, items(step), keep, keep_replay)
    manager.wait()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def manager(tmp_path):
    return CheckpointManager(tmp_path / "checkpoints")


@pytest.fixture
def moments(tmp_path_factory, monkeypatch):
    """Calls an action, and returns a copy of a folder as each kill on the way would leave it."""

    def collect(folder, action):
        copies, root = [], tmp_path_factory.mktemp("moments")

        def copy_first(function):
            def wrapper(*args, **kwargs):
                copies.append(shutil.copytree(folder, root / str(len(copies))))
                return function(*args, **kwargs)

            return wrapper

        with monkeypatch.context() as patch:
            for name in ("rename", "unlink"):
                patch.setattr(os, name, copy_first(getattr(os, name)))
            action()
        return copies

    return collect


def test_pruning_keeps_the_newest_also_past_two_to_the_31(manager):
    save(manager, 9, 10, 2**31 - 1, 2**31 + 1, keep=3)
    assert manager.steps() == [10, 2**31 - 1, 2**31 + 1]
    assert [len(manager.open(step).items) for step in manager.steps()] == [1, 2, 2]
    assert names(manager.folder / "10") == ["manifest-0.json", "no_replay", "state"]
    manager.open(10).verify()
    with pytest.raises(UsageError, match=r"no checkpoint of step 9\. It has: 10, "):
        manager.open(9)


def test_setting_aside_and_dropping_replay(manager):
    assert manager.steps() == []
    save(manager, 1, 2, 3)
    manager.set_aside_after(2)
    save(manager, 3)
    manager.set_aside_after(2)
    manager.drop_replay()
    manager.clean()
    assert names(manager.folder) == ["1", "2", "3.set_aside", "3.set_aside_2"]
    assert Checkpoint(manager.folder / "3.set_aside").read("replay_0")["x"] == [3]
    assert manager.open(2).items == ["state"]
    with pytest.raises(UsageError, match="holds no 'replay_0'"):
        manager.open(2).read("replay_0")


def test_a_moved_folder_opens_by_a_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(CheckpointManager("my run"), 7)
    Path("my run").rename("moved run")
    opened = CheckpointManager(f"../{tmp_path.name}/moved run").open(7)
    assert (opened.record, opened.read("state")["x"]) == ({"step": 7}, [7])


def test_damage_to_any_file_is_found_and_named(manager):
    save(manager, 1)
    folder = manager.folder / "1"
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert len(files) > 4
    for file in files:
        whole = file.read_bytes()
        altered = whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
        for content in (whole[:-1], b"", altered, None):
            file.unlink() if content is None else file.write_bytes(content)
            with pytest.raises(DamagedCheckpoint, match=file.relative_to(folder).as_posix()):
                manager.open(1).verify()
        file.write_bytes(whole)
    manager.open(1).verify()


def test_lost_replay_is_damage_but_spares_the_other_items(manager):
    save(manager, 1)
    shutil.rmtree(manager.folder / "1" / "replay_0")
    assert manager.open(1).read("state")["x"] == [1]
    with pytest.raises(DamagedCheckpoint, match=r"replay_0/.* is missing"):
        manager.open(1).read("replay_0")


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "manifest-0.json").write_text(
        json.dumps({"format_version": checkpoint.FORMAT_VERSION + 1})
    )
    with pytest.raises(UsageError, match="Upgrade"):
        Checkpoint(tmp_path)


def test_a_kill_while_saving_and_pruning_leaves_only_whole_checkpoints(manager, moments):
    save(manager, 1, 2)
    seen = set()
    for folder in moments(manager.folder, lambda: save(manager, 3, keep=2, keep_replay=1)):
        survivor = CheckpointManager(folder)
        steps = survivor.steps()
        seen.add(tuple(steps))
        assert "replay_0" in survivor.open(steps[-1]).items
        survivor.clean()
        assert names(folder) == [str(step) for step in steps]
        for opened in map(survivor.open, steps):
            opened.verify()
            assert (opened.path / "replay_0").exists() == ("replay_0" in opened.items)
    assert seen == {(1, 2), (1, 2, 3), (2, 3)}


def test_a_kill_while_replacing_leaves_the_old_or_the_new(tmp_path, moments):
    def write(folder, value):
        write_checkpoint(folder / "5", {"value": value}, items(value, ["state"]))

    assert not checkpoint_exists(tmp_path / "5")
    write(tmp_path, 1)
    seen = []
    for folder in moments(tmp_path, lambda: write(tmp_path, 2)):
        assert checkpoint_exists(folder / "5")
        assert CheckpointManager(folder).steps() == [5]
        opened = Checkpoint(folder / "5")
        assert opened.read("state")["x"] == [opened.record["value"]]
        seen.append((opened.path.name, opened.record["value"]))
        write(folder, 3)
        assert (names(folder), Checkpoint(folder / "5").record) == (["5"], {"value": 3})
    assert list(dict.fromkeys(seen)) == [("5", 1), ("5.old", 1), ("5", 2)]


@pytest.mark.parametrize("report", ["wait", "save"])
def test_a_full_disk_is_reported_and_loses_nothing(manager, monkeypatch, report):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(manager, 1)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "fsync", full)
        manager.save(2, {}, items(2), keep=1)
        with pytest.raises(RunError, match="No space left"):
            manager.wait() if report == "wait" else manager.save(3, {}, items(3), keep=1)
        with pytest.raises(RunError, match="No space left"):
            write_checkpoint(manager.folder / "1", {}, items(2))
    assert names(manager.folder) == ["1"]
    assert manager.open(1).read("state")["x"] == [1]
    save(manager, 2, keep=1)
    assert manager.steps() == [2]


def test_a_failing_source_commits_nothing(manager):
    def source():
        yield from items(1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        manager.save(1, {}, source(), keep=0)
    manager.wait()
    assert names(manager.folder) == []


def test_save_returns_before_the_disk_and_later_changes_do_not_reach_it(manager, monkeypatch):
    disk_is_free, write_item = threading.Event(), checkpoint.write_item
    monkeypatch.setattr(
        checkpoint, "write_item", lambda *args: disk_is_free.wait(30) and write_item(*args)
    )
    record, array = {"seen": [1]}, np.array([1])
    manager.save(1, record, [("state", {"x": array})], keep=0)
    assert manager.steps() == []
    record["seen"][0] = array[0] = 2
    disk_is_free.set()
    manager.wait()
    assert (manager.open(1).record, manager.open(1).read("state")["x"]) == ({"seen": [1]}, [1])


def test_the_source_waits_for_a_slow_disk(manager, monkeypatch):
    monkeypatch.setattr(manager_module, "_MAX_UNWRITTEN_BYTES", 200)

    def source():
        for i in range(6):
            assert i < 3 or (manager.folder / "1.partial" / str(i - 3) / "arrays.json").exists()
            yield str(i), {"x": np.ones(100, np.uint8)}

    manager.save(1, {}, source(), keep=0)
    manager.wait()
    assert len(manager.open(1).items) == 6


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_last_process_commits(tmp_path, order):
    for index in order:
        manager = CheckpointManager(tmp_path, index, 2)
        assert manager.steps() == []
        manager.save(4, {"from": index}, items(index, [f"shard_{index}"]), keep=1)
        manager.wait()
    opened = CheckpointManager(tmp_path).open(4)
    assert (opened.record, opened.items) == ({"from": 0}, ["shard_0", "shard_1"])
    (opened.path / "manifest-1.json").unlink()
    with pytest.raises(DamagedCheckpoint, match=r"manifest-1\.json is missing"):
        manager.open(4)


def test_a_save_ahead_stands_until_every_process_has_written_the_whole(tmp_path):
    managers = [CheckpointManager(tmp_path, index, 2) for index in (0, 1)]
    managers[0].save_ahead(4, {}, items(0, ["state_0"]))
    managers[0].save(4, {}, items(0, ["state_0", "replay_0"]), keep=1)
    managers[0].wait()
    assert managers[0].steps() == []
    managers[1].save_ahead(4, {}, items(1, ["state_1"]))
    assert managers[0].open(4).items == ["state_0", "state_1"]
    managers[1].save(4, {}, items(1, ["state_1", "replay_1"]), keep=1)
    managers[1].wait()
    assert names(tmp_path) == ["4"] and len(managers[0].open(4).items) == 4
    managers[0].open(4).verify()


def test_processes_that_finish_together_commit_once(tmp_path):
    managers = [CheckpointManager(tmp_path, index, 4) for index in range(4)]
    for step, manager in itertools.product(range(25), managers):
        manager.save(step, {}, [], keep=2)
    for manager in managers:
        manager.wait()
    assert names(tmp_path) == ["23", "24"]


HOST = """
import sys, jax, numpy as np
from qiln.runs.checkpoint_manager import CheckpointManager
folder, address, index = sys.argv[1], sys.argv[2], int(sys.argv[3])
jax.distributed.initialize(
    address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
)
assert jax.process_count() == 2
manager = CheckpointManager(folder, index, 2)
# Unequal numbers of items would hang at any barrier.
items = [(f"{index}_{i}", {"x": np.array(10 * index + i)}) for i in range(index + 1)]
manager.save(1, {}, items, 0)
manager.wait()
"""


@pytest.mark.slow
def test_every_host_writes_its_own_arrays_under_jax_distributed(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-c", HOST, tmp_path, address]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    cluster = [subprocess.Popen([*command, index], env=environment) for index in "01"]
    try:
        assert [host.wait(50) for host in cluster] == [0, 0]
    finally:
        for host in cluster:
            host.kill()
    opened = Checkpoint(tmp_path / "1")
    values = {name: opened.read(name)["x"] for name in opened.items}
    assert values == {"0_0": 0, "1_0": 10, "1_1": 11}


TOO_LARGE = """
import resource, sys, numpy as np
from qiln.errors import RunError
from qiln.runs.checkpoint_manager import CheckpointManager
resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
manager = CheckpointManager(sys.argv[1])
manager.save(2, {}, [("state", {"x": np.random.default_rng(0).random(200_000)})], keep=1)
try:
    manager.wait()
except RunError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_write_that_the_system_refuses(manager):
    save(manager, 1)
    command = [sys.executable, "-B", "-c", TOO_LARGE, manager.folder]
    assert "File too large" in subprocess.check_output(command, text=True, timeout=50)
    assert names(manager.folder) == ["1"]
