import subprocess
import sys

import pytest

from tests.support.runs import ROOT


@pytest.mark.thorough  # In CI, the tests of resuming and of two hosts kill runs.
@pytest.mark.skipif(sys.platform == "win32", reason="It needs fork and SIGKILL.")
@pytest.mark.parametrize("path", ["fused", "gymnasium", "atari"])
def test_runs_that_are_killed_end_as_if_they_had_not_been(path):
    command = [sys.executable, ROOT / "scripts" / "soak.py", "--kills=2", f"--paths={path}"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert f"{path}: 2 kills" in process.stdout
