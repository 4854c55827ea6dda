"""Several processes that train one run, through `jax.distributed`."""

import contextlib
import os
import re
from collections.abc import Iterator

import jax
import numpy as np

from qiln.configs.run_settings import HardwareSettings
from qiln.errors import QilnError, RunError, UsageError
from qiln.types import PyTree

_WILDCARD = r"[0.]+|\[?[0:]+\]?"  # The hosts that stand for every interface, such as [::].
_DETECTION_SECONDS = 300  # As in `jax.distributed.initialize`.


def join_cluster(settings: HardwareSettings, has_run_dir: bool) -> None:
    """Connects this process to the others, if there are any. It must precede any use of JAX."""
    address, count, index = (
        settings.coordinator_address,
        settings.num_processes,
        settings.process_index,
    )
    if not (address or count > 1 or index or settings.detect_cluster):
        return
    if not has_run_dir:
        raise UsageError("Several processes need one --run_dir, on a disk that they share.")
    host, _, port = address.rpartition(":")
    is_address = bool(host) and port.isdigit()
    if settings.detect_cluster and address and not is_address:
        raise UsageError(f"--coordinator_address must be HOST:PORT, not {address!r}.")
    if not settings.detect_cluster and not (is_address and index < count > 1):
        raise UsageError(
            "Several processes need --coordinator_address=HOST:PORT, --num_processes above 1 and "
            "a --process_index below it, or else --detect_cluster."
        )
    if re.fullmatch(_WILDCARD, host):
        raise UsageError(
            f"--coordinator_address={address} would listen on every interface. Give the address "
            "at which the other hosts reach process 0."
        )
    if jax.distributed.is_initialized():
        return
    # JAX's own service would take SIGTERM away from the handler that saves the run.
    jax.config.update("jax_enable_preemption_service", False)  # type: ignore[no-untyped-call, unused-ignore]
    if settings.detect_cluster:
        try:
            address = address or os.getenv("JAX_COORDINATOR_ADDRESS") or _detect_address()
            jax.distributed.initialize(address, coordinator_bind_address=_bind_address(address))
        except ValueError as error:
            raise UsageError(
                f"--detect_cluster found no cluster ({error}). Give --coordinator_address, "
                "--num_processes and --process_index in its place."
            ) from error
    else:
        jax.distributed.initialize(
            address,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=_bind_address(address),
        )


def _detect_address() -> str:
    """The address that JAX would find. It has no public way to ask before it listens."""
    from jax._src.clusters import ClusterEnv

    address, *_ = ClusterEnv.auto_detect_unset_distributed_params(
        None, None, None, None, None, _DETECTION_SECONDS
    )
    if address is None:
        raise ValueError("this is no job of Slurm, Open MPI or Kubernetes, and no TPU pod")
    return address


def _bind_address(address: str) -> str:
    """Where process 0 listens. JAX's default is every interface, with no authentication."""
    return os.getenv("JAX_COORDINATOR_BIND_ADDRESS") or address


@contextlib.contextmanager
def lost_peers_explained() -> Iterator[None]:
    """Turns a failed exchange with another process into a `RunError`."""
    try:
        yield
    except QilnError:
        raise
    except (RuntimeError, ValueError) as error:  # XLA has no exception type for these failures.
        if not (jax.distributed.is_initialized() and re.search("(?i)gloo|nccl", str(error))):
            raise
        raise RunError(
            "Another process of this run has ended or cannot be reached. The last checkpoint is "
            f"intact: start all the processes again.\n{str(error).splitlines()[0]}"
        ) from error


def is_leader() -> bool:
    """Whether this is the process that writes the logs and the shared state."""
    return jax.process_index() == 0


def own_range(total: int) -> range:
    """This process's share of `total` environments."""
    share = total // jax.process_count()
    return range(jax.process_index() * share, (jax.process_index() + 1) * share)


def gather(tree: PyTree) -> PyTree:
    """Joins every process's NumPy arrays along their first axis. All must call it."""
    if jax.process_count() == 1:
        return tree
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(tree, tiled=True)


def largest(*numbers: int) -> list[int]:
    """Returns each int32 number's maximum over the processes. All must call it."""
    return [int(x) for x in gather(np.array([numbers], np.int32)).max(0)]


def barrier() -> None:
    """Waits until every process has come here."""
    largest(0)
