import io
import logging
import sys
from types import SimpleNamespace

import pytest

from tests.support.runs import train


@pytest.mark.usefixtures("shared_random_play")
@pytest.mark.parametrize("stderr", [None, SimpleNamespace(write=len)], ids=["none", "write only"])
def test_a_run_needs_no_real_stderr(stderr, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        patch.setattr(logging.root, "handlers", [])
        result = train(tmp_path, total_steps=8, quiet=False)  # It warns of its long schedules.
    assert result.score and capsys.readouterr().out == ""


@pytest.mark.usefixtures("shared_random_play")
@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_warning_has_one_form_though_a_library_sets_up_logging(
    is_terminal, tmp_path, monkeypatch
):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal

    def warn(line):
        logging.getLogger("qiln.training").warning("Careful.")
        logging.basicConfig()  # As absl does when it first logs.

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        patch.setattr(logging.root, "handlers", [])
        for name in "ab":
            train(tmp_path / name, warn, total_steps=8, log_every=4, quiet=False)
    warnings = [line for line in stderr.getvalue().splitlines() if "Careful" in line]
    assert warnings == ["Warning: Careful."] * 4


def test_a_programs_own_handler_gets_the_warnings_instead(capsys, caplog):
    logging.getLogger("qiln.training").warning("Careful.")
    assert "Careful." in caplog.text and capsys.readouterr().err == ""
