"""Tests run on four simulated CPU devices, and compile quickly into slow programs."""

import gc
import os
from importlib.metadata import version

# Variables, so that commands started by tests inherit them.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
# XLA's older code generator compiles in less than half the time. Later releases have dropped it,
# and end the process when they meet its flag.
if version("jaxlib").startswith("0.10."):
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )
# Importing and tracing create many objects but little garbage.
gc.set_threshold(100_000, 20, 100)

import jax  # noqa: E402
import pytest  # noqa: E402

pytest_plugins = ["tests.support.fixtures"]


def pytest_collection_finish():
    gc.freeze()  # Else each full collection would walk all that the tests have imported.


@pytest.fixture(scope="session", autouse=True)
def state_folder(tmp_path_factory):
    """Training notes which code is the user's own, and tests must add nothing to those notes."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """One cache for all tests and workers, in place of the user's own."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    options = {
        "jax_compilation_cache_dir": os.getenv("JAX_COMPILATION_CACHE_DIR", str(folder / "cache")),
        "jax_persistent_cache_min_compile_time_secs": 0.1,
    }
    for name, value in options.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
