"""A new run replaces no file that it finds in its folder."""

from tests.support.runs import train_command


def test_someones_own_random_play_is_kept(tmp_path):
    (file := tmp_path / "random_play.json").write_text("mine")
    outcome = train_command(tmp_path)
    assert outcome.status == 2 and "holds random_play.json" in outcome.stderr
    assert file.read_text() == "mine"
