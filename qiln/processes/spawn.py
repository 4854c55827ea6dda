"""Starts worker processes that leave signals to their parent, and never outlive it."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import resource_tracker
from typing import Any, NamedTuple

# A terminal or a scheduler sends these to every process. Workers ignore them, so that the parent
# can save the run first. SIGHUP comes when a terminal closes, SIGUSR2 and SIGXCPU when a job's time
# is nearly up, and SIGBREAK from Ctrl-Break on Windows.
_STOP_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP", "SIGUSR2", "SIGXCPU", "SIGBREAK")
STOP_SIGNALS = [getattr(signal, name) for name in _STOP_NAMES if hasattr(signal, name)]
CONTEXT = multiprocessing.get_context("spawn")  # A fork can deadlock under JAX.
_PR_SET_PDEATHSIG = 1
_EXIT_SECONDS = 2.0
_is_command = False


def mark_as_command() -> None:
    """Notes that no script of a user's runs in this process, whose state a worker would lack."""
    global _is_command
    _is_command = True


def is_command() -> bool:
    return _is_command


class Child(NamedTuple):
    """A worker process, and the parent's end of the pipe to it."""

    process: Any
    pipe: Any

    def post(self, message: object) -> None:
        with contextlib.suppress(OSError):  # A dead worker is reported when its answer is read.
            self.pipe.send(message)

    def cause_of_death(self) -> str:
        self.process.join(_EXIT_SECONDS)
        code = self.process.exitcode or 0
        return f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"


def spawn(serve: Callable[..., None], *arguments: object) -> Child:
    """Starts a process that runs `serve(pipe, *arguments)`, until that finds the pipe closed."""
    ours, theirs = CONTEXT.Pipe()
    from_main_thread = threading.current_thread() is threading.main_thread()
    process = CONTEXT.Process(
        target=_run, args=(from_main_thread, serve, theirs, *arguments), name="qiln-worker"
    )
    # Classes of the user's script are pickled by value, so workers need not run the script again.
    script, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        with _signals_blocked():
            process.start()
    finally:
        sys.modules["__main__"] = script
        theirs.close()
    return Child(process, ours)


def end(children: Sequence[Child], seconds: float = _EXIT_SECONDS) -> None:
    """Closes the workers' pipes, and kills those that have not exited after `seconds`."""
    deadline = time.monotonic() + seconds
    try:
        for child in children:
            child.pipe.close()
        for child in children:
            child.process.join(max(0.0, deadline - time.monotonic()))
    finally:
        for child in children:
            child.process.kill()
            child.process.join()


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Blocks the signals. A child inherits that, and is safe until it can ignore them itself."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        resource_tracker.ensure_running()  # Its first start unblocks the signals.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _run(from_main_thread: bool, serve: Callable[..., None], *arguments: object) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    # Linux can kill a worker when its parent ends, even if native code holds Python's lock. It does
    # so when the starting thread ends, so only workers started by the main thread ask for it.
    if sys.platform == "linux" and from_main_thread:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, OSError):
        serve(*arguments)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
