"""Every version opens, continues, exports and reports the runs that earlier versions stored.

`scripts/make_stored_runs.py` makes one archive for each format, and describes its runs.
"""

import json
import re
import shutil
import zipfile

import numpy as np
import pytest

from tests.release import readings
from tests.release.readings import FIXTURES, command, log_lines, seed_folders

ARCHIVES = sorted(FIXTURES.glob("format_*.zip"))
# CI continues more runs of format 1, since their arrays must be migrated.
CONTINUED_IN_CI = {
    "format_1": ("defaults", "categorical", "seeds", "recurrent", "own_parts"),
    "format_2": ("defaults", "categorical", "allround"),
}
EXPORTED_IN_CI = {"format_1": ("categorical", "rollout"), "format_2": ("allround",)}


def each_run(in_ci=None):
    """Runs a test on each stored run. With `in_ci`, those are slow, and the others thorough."""
    cases = []
    for archive in ARCHIVES:
        for name in (x.stem for x in zipfile.Path(archive).iterdir() if x.suffix == ".json"):
            is_in_ci = in_ci and name in in_ci.get(archive.stem, ())
            mark = pytest.mark.slow if is_in_ci else pytest.mark.thorough
            label = f"{archive.stem}-{name}"
            cases.append(pytest.param((archive, name), id=label, marks=mark if in_ci else ()))
    return pytest.mark.parametrize("stored", cases, indirect=True)


@pytest.fixture
def stored(request, tmp_path):
    """A stored run's folder, and what the version that made it read from it."""
    archive, name = request.param
    shutil.unpack_archive(archive, tmp_path)
    return tmp_path / name, json.loads((tmp_path / f"{name}.json").read_text(encoding="utf-8"))


def assert_close(values, known):
    np.testing.assert_allclose(values, known, rtol=0, atol=1e-4 * np.abs(known).max())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stored_settings(run_dir):
    text = (run_dir / "config.flags").read_text(encoding="utf-8")
    return dict(re.findall(r"^--(\w+)=(.*?)(?: +#.*)?$", text, re.MULTILINE))


@each_run()
def test_a_stored_policy_gives_the_values_that_it_gave_then(stored):
    run_dir, known = stored
    for folder, values in zip(seed_folders(run_dir), known["q_values"], strict=True):
        assert_close(readings.q_values(folder, known["episode"]), values)


@each_run(EXPORTED_IN_CI)
def test_a_stored_run_evaluates_and_exports_as_it_did_and_stays_unchanged(stored, tmp_path):
    run_dir, known = stored
    folder, before = seed_folders(run_dir)[-1], contents(run_dir)
    assert_close(readings.q_values(folder, known["episode"], "best"), known["q_values"][-1])

    evaluation = readings.evaluation(folder)
    assert {key: evaluation[key] for key in known["evaluation"]} == pytest.approx(
        known["evaluation"]
    )

    exported = readings.exported(folder, tmp_path / "policy.stablehlo")
    assert exported["inputs"] == known["export"]["inputs"]
    assert exported["outputs"].items() >= known["export"]["outputs"].items()
    assert_close(exported["q_values"], known["export"]["q_values"])
    assert contents(run_dir) == before


@each_run(CONTINUED_IN_CI)
def test_a_stored_run_continues_as_its_own_version_continued_it(stored):
    run_dir, known = stored
    folders = seed_folders(run_dir)
    before, settings = [log_lines(folder) for folder in folders], stored_settings(run_dir)
    _, stderr = command("train", f"--run_dir={run_dir}", *known["continuing_flags"])
    assert "did not repeat" not in stderr
    del settings["total_steps"]
    now = stored_settings(run_dir)
    assert {name: now.get(name, value) for name, value in settings.items()} == settings

    # Noisy layers learn other values under a release of JAX that draws other normals.
    is_comparable = known["normals"] in (None, pytest.approx(readings.some_normals(), abs=1e-5))
    for folder, old_lines, continued in zip(folders, before, known["continued"], strict=True):
        *lines, line = log_lines(folder)
        assert lines == old_lines
        for count in ("step", "learner/updates", "replay/size"):
            assert line[count] == continued["line"][count]
        if is_comparable:
            expected = {tag: x for tag, x in continued["line"].items() if "time/" not in tag}
            actual = {tag: line.get(tag) for tag in expected}
            assert actual == pytest.approx(expected, rel=1e-3, abs=1e-4)
            assert_close(readings.q_values(folder, known["episode"]), continued["q_values"])


@pytest.mark.slow
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.stem)
def test_a_report_gives_the_scores_of_stored_runs(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path / "runs")
    command("report", tmp_path / "runs", f"--out={tmp_path / 'report'}")
    summary = json.loads((tmp_path / "report" / "summary.json").read_text(encoding="utf-8"))
    logs = (tmp_path / "runs").rglob("metrics.jsonl")
    scores = [log_lines(log.parent)[-1]["eval/return"] for log in logs]
    assert sorted(run["score"] for run in summary["runs"]) == pytest.approx(sorted(scores))


@pytest.mark.slow
def test_the_format_of_today_and_each_before_it_have_stored_runs(tmp_path):
    formats = range(1, readings.format_of_today(tmp_path) + 1)
    assert {archive.name for archive in ARCHIVES} == {f"format_{n}.zip" for n in formats}, (
        "Run scripts/make_stored_runs.py."
    )
