"""Fixtures for the tests of whole runs. Finished runs are shared, so copy one to change it."""

import os
import subprocess
import sys

import pytest

from tests.support import programs
from tests.support.runs import ROOT, train
from tests.support.training import HOST, shared_random_play


@pytest.fixture(scope="session", autouse=True)
def _reusing_programs():
    with programs.reusing_programs():
        yield


@pytest.fixture
def own_programs(monkeypatch):
    """For a test that watches tracing or compiling, which another test may have done already."""
    monkeypatch.setattr(programs, "first_made", lambda make, *parts: make())


@pytest.fixture(name="shared_random_play")
def _shared_random_play():
    with shared_random_play():
        yield


@pytest.fixture(scope="session")
def fused_run(tmp_path_factory):
    """400 steps that never stopped, with checkpoints at 100, 200, 300 and 400."""
    with shared_random_play():
        return train(tmp_path_factory.mktemp("fused"), checkpoint_every=100).run_dir


@pytest.fixture(scope="session")
def host_run(tmp_path_factory):
    """The same on Gymnasium's CartPole."""
    with shared_random_play():
        return train(tmp_path_factory.mktemp("host"), checkpoint_every=100, **HOST).run_dir


@pytest.fixture
def launch():
    """Starts Python in a process of its own, which does not outlive the test."""
    started = []

    def start(*arguments, cwd=ROOT, devices=4):
        # Without proxies, gRPC goes straight to the loopback address.
        variables = {name: x for name, x in os.environ.items() if "proxy" not in name.lower()}
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=cwd,
            env=variables | {"JAX_NUM_CPU_DEVICES": str(devices)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            process.kill()
