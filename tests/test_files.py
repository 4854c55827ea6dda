from pathlib import Path

import pytest

from qiln.files import atomic_output, user_path


def test_a_tilde_is_the_home_folder_and_never_an_error():
    assert user_path("~/runs") == Path.home() / "runs"
    assert user_path("~no_such_user/runs").name == "runs"


def test_the_output_appears_only_when_it_is_complete(tmp_path):
    path = tmp_path / "play.gif"
    path.write_text("old")
    with atomic_output(path) as temporary:
        temporary.write_text("new")
        assert (temporary.suffix, path.read_text()) == (".gif", "old")
    assert path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [path]


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "config.flags"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_output(path) as temporary:
        temporary.write_text("ha")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]
