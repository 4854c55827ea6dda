"""However a stored run is damaged, each command gives the right result or a named error."""

import dataclasses
import json
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, Phase, event, given, settings
from hypothesis import strategies as st

from qiln.inference import evaluation
from qiln.reports import output
from qiln.runs.checkpoint import Checkpoint
from tests.support.runs import command, reproducible_lines, train, train_command
from tests.support.training import (
    assert_same_arrays,
    contents,
    copy_of,
    shared_random_play,
)

TEXT_FILES = ("config.flags", "spec.json", "metrics.jsonl")
# Drawing a region first keeps the many files of old checkpoints from taking most of the draws.
REGIONS = (
    *("checkpoints/400/**/*", "checkpoints/400/replay*/**/*", "checkpoints/400/policy/**/*"),
    *("checkpoints/300/**/*", "checkpoints/**/*", "checkpoints/*", "best/**/*", "*", *TEXT_FILES),
)


class Damage(NamedTuple):
    region: str
    index: int
    kind: str
    position: float

    def apply(self, run_dir):
        paths = sorted(path for path in run_dir.glob(self.region) if path.exists())
        if not paths:
            return  # The damage before has removed them.
        path = paths[self.index % len(paths)]
        if path.is_file() and self.kind in ("cut", "changed"):
            content = bytearray(path.read_bytes())
            at = int(self.position * len(content))
            if self.kind == "cut":
                del content[at:]
            elif content:
                # The text files have no checksum, so a change that leaves one valid is an edit.
                content[at] ^= 0x80 if path.name in TEXT_FILES else 1
            path.write_bytes(content)
            return
        was_file = path.is_file()
        path.unlink() if was_file else shutil.rmtree(path)
        if self.kind == "dangling link":
            path.symlink_to(run_dir / "unmounted")
        elif self.kind == "wrong type":
            path.mkdir() if was_file else path.touch()
        elif self.kind != "removed":
            path.mkdir()  # A folder that is cut or changed is emptied.


DAMAGES = st.builds(
    Damage,
    st.sampled_from(REGIONS),
    st.integers(0, 999),
    st.sampled_from(["cut", "changed", "removed", "dangling link", "wrong type"]),
    st.integers(0, 999).map(lambda x: x / 1000),
)


class Intact(NamedTuple):
    """What the commands give for the undamaged run."""

    trained: dict[int, Path]  # By total_steps.
    evaluations: dict[int, str]  # By checkpoint.
    report: str


@pytest.fixture(scope="module")
def intact(fused_run, tmp_path_factory):
    folder, make, evaluators = tmp_path_factory.mktemp("intact"), evaluation.Evaluator, {}

    def evaluator(q, settings, *arguments):
        key = repr((q, dataclasses.replace(settings, run=None)))
        if key not in evaluators:
            evaluators[key] = make(q, settings, *arguments)
        return evaluators[key]

    with shared_random_play(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluation, "Evaluator", evaluator)  # Tracing it would take most of the time,
        patch.setattr(output, "write_report", lambda *_: None)  # and so would drawing figures.
        longer = train(copy_of(fused_run, folder), total_steps=500).run_dir
        evaluations = {
            step: command("eval", f"--run_dir={fused_run}", f"--checkpoint={step}").stdout
            for step in (100, 200, 300, 400)
        }
        report = command("report", fused_run, f"--out={folder}").stdout
        assert report and all(evaluations.values())
        yield Intact({400: fused_run, 500: longer}, evaluations, report)


def is_refused(name, outcome, run_dir):
    event(f"{name} exits with {outcome.status}")
    if outcome.status:
        error = outcome.stderr.partition("Error: ")[2]
        assert outcome.status == 2, outcome.stderr
        assert str(run_dir) in error or "No run has logged" in error, outcome.stderr
    return bool(outcome.status)


def policies(run_dir):
    return [contents(folder) for folder in run_dir.rglob("policy") if folder.is_dir()]


def log_lines(run_dir):
    files = [path for path in run_dir.glob("metrics.jsonl*") if path.is_file()]
    return {line for path in files for line in path.read_bytes().splitlines()}


def training_metrics(run_dir):
    """A step that is no longer the last is not evaluated again, so the scores are left out."""
    return {
        line["step"]: {tag: x for tag, x in line.items() if not tag.startswith("eval/")}
        for line in reproducible_lines(run_dir)
    }


def check(intact, run_dir, total_steps):
    original, expected = intact.trained[400], intact.trained[total_steps]
    before, lines = contents(run_dir), log_lines(run_dir) & log_lines(original)
    weights = [policy for policy in policies(run_dir) if policy in policies(original)]
    best = contents(run_dir / "best/policy")

    outcome = command("eval", f"--run_dir={run_dir}")
    if not is_refused("eval", outcome, run_dir):
        step = json.loads(outcome.stdout)["step"]
        assert outcome.stdout == intact.evaluations[step]
        assert (
            step == 400 or "damaged" in outcome.stderr or not (run_dir / "checkpoints/400").exists()
        )
    outcome = command("report", run_dir, f"--out={run_dir.parent}")
    if not is_refused("report", outcome, run_dir):
        assert outcome.stdout == intact.report
    assert contents(run_dir) == before

    outcome = train_command(run_dir, total_steps=total_steps)
    if is_refused("train", outcome, run_dir):
        assert contents(run_dir) == before
        return
    assert lines <= log_lines(run_dir)
    kept = policies(run_dir)
    # A later evaluation may replace the best policy.
    assert all(policy in kept or policy == best for policy in weights)
    assert reproducible_lines(run_dir)[-1]["step"] == total_steps
    is_complete = training_metrics(run_dir).keys() == training_metrics(expected).keys()
    assert is_complete or "gap" in outcome.stderr
    if "warms up again" not in outcome.stderr:
        found, right = (Checkpoint(x / f"checkpoints/{total_steps}") for x in (run_dir, expected))
        assert_same_arrays(found.read("policy"), right.read("policy"))
        assert reproducible_lines(run_dir)[-1] == reproducible_lines(expected)[-1]
        right = training_metrics(expected)
        assert all(line == right[step] for step, line in training_metrics(run_dir).items())


@pytest.mark.parametrize(
    "examples",
    [pytest.param(10, marks=pytest.mark.slow), pytest.param(300, marks=pytest.mark.thorough)],
)
def test_damage_gives_the_right_result_or_a_named_error_and_nothing_is_lost(examples, intact):
    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],  # The examples are small already, and each is costly.
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(DAMAGES, min_size=1, max_size=2), st.sampled_from([400, 500]))
    def run(damages, total_steps):
        with tempfile.TemporaryDirectory() as folder:
            run_dir = copy_of(intact.trained[400], Path(folder))
            for damage in damages:
                damage.apply(run_dir)
            check(intact, run_dir, total_steps)

    run()
