import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from qiln.processes.signals import StopSignals

ALL_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP", "SIGUSR2", "SIGXCPU")
NAMES = [name for name in ALL_NAMES if hasattr(signal, name)]
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGHUP")


@pytest.fixture(autouse=True)
def default_handlers():
    """The tests themselves may run under `nohup`."""
    before = {number: signal.getsignal(number) for number in map(signal.Signals.__getitem__, NAMES)}
    for number in before.keys() - {signal.SIGINT}:
        signal.signal(number, signal.SIG_DFL)
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("name", NAMES)
def test_the_first_signal_is_noted_and_the_handler_comes_back(name, caplog):
    number = getattr(signal, name)
    before = signal.getsignal(number)
    with StopSignals() as stop:
        assert stop.received is None
        signal.raise_signal(number)
        signal.raise_signal(signal.SIGTERM)
    assert stop.received == number
    assert [name in message for message in caplog.messages] == [True]
    assert signal.getsignal(number) == before


@posix
def test_nohup_and_a_launchers_own_handler_keep_their_effect():
    seen = []
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGUSR2, lambda number, _: seen.append(number))
    with StopSignals() as stop:
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGUSR2)
    assert stop.received is None and seen == [signal.SIGUSR2]


IN_A_TERMINAL = """
import fcntl, sys, termios, time
from qiln.processes.signals import StopSignals
fcntl.ioctl(0, termios.TIOCSCTTY)
with StopSignals() as stop:
    print("ready", flush=True)
    while not stop.received:
        time.sleep(0.01)
    print("saving", flush=True)
    print("saved", file=sys.stderr)
sys.exit(128 + stop.received)
"""


@posix
def test_a_program_can_still_print_once_its_terminal_has_closed():
    window, terminal = os.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    command = [sys.executable, "-c", IN_A_TERMINAL]
    with subprocess.Popen(command, start_new_session=True, **streams) as process:
        os.close(terminal)
        with os.fdopen(window, "rb") as screen:
            assert screen.readline().strip() == b"ready"
        assert process.wait(30) == 128 + signal.SIGHUP


def test_a_second_interrupt_leaves_at_once():
    program = (
        "import signal; from qiln.processes.signals import StopSignals\n"
        "with StopSignals():\n"
        "    for i in range(2): signal.raise_signal(signal.SIGINT); print(i, flush=True)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (130, "0\n")


def test_a_second_interrupt_spares_a_notebook(monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    with StopSignals():
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_other_threads_leave_the_handlers_alone():
    def handler_inside():
        with StopSignals():
            return signal.getsignal(signal.SIGINT)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(handler_inside).result() == signal.getsignal(signal.SIGINT)
