"""A stored run is data: what its flags may name, and what happens when they are damaged."""

import json
import re
import sys

import pytest

import qiln
from qiln.export import export_policy
from qiln.reports.analysis import analyze
from qiln.runs.folder import RunFolder
from tests.support.runs import command, train_command
from tests.support.synthetic_runs import write_run
from tests.support.training import contents, copy_of

pytestmark = pytest.mark.usefixtures("shared_random_play")

# Importing this module leaves a mark. Its part behaves as qiln's default does.
MARKER = """
import dataclasses, pathlib
from qiln.agents.value_models import Scalar
pathlib.Path({mark!r}).touch()
@dataclasses.dataclass(frozen=True)
class Part(Scalar): pass
"""


@pytest.fixture
def run_dir(fused_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield copy_of(fused_run, tmp_path / "download").rename(tmp_path / "download" / "theirs")
    for name in [x for x in sys.modules if x.partition(".")[0] in ("download", "marker")]:
        del sys.modules[name]


def store(run_dir, *lines):
    with (run_dir / "config.flags").open("a") as file:
        file.writelines(f"{line}\n" for line in lines)


def plant(folder, tmp_path):
    (folder / "marker.py").write_text(MARKER.format(mark=str(tmp_path / "mark")))
    return tmp_path / "mark"


def assert_refused(run_dir, words, *flags, commands=("train", "eval")):
    before = contents(run_dir)
    for name in commands:
        own = {"export": ["--out=policy.stablehlo"], "train": ["--total_steps=404"]}.get(name, [])
        outcome = command(name, f"--run_dir={run_dir}", *own, *flags)
        assert outcome.status == 2 and words in outcome.stderr, outcome.stderr
    assert contents(run_dir) == before


@pytest.mark.parametrize(
    ("env", "kwargs", "words"),
    [
        ("os:mkdir", {"path": "mark"}, "standard library"),
        ("posix:mkdir", {"path": "mark"}, "standard library"),
        ("os.path:exists", {"path": "mark"}, "standard library"),
        ("tests.support.runs:Path", {}, "standard library"),
        ("tests.support.runs:io", {}, "standard library"),
        ("tests.support.training:shutil.os.mkdir", {"path": "mark"}, "There is no"),
        ("gymnasium:make", {"id": "this:Env-v0"}, "standard library"),
        ("qiln.imports:import_object", {"path": "marker:Part"}, "none of qiln's"),
        ("qiln.runs.folder:RunFolder", {"path": "mark"}, "none of qiln's"),
    ],
)
def test_no_function_is_called_as_an_environment(env, kwargs, words, run_dir, tmp_path):
    mark = plant(tmp_path, tmp_path)
    store(run_dir, f"--env={env}", f"--env_kwargs={json.dumps(kwargs)}")
    assert_refused(run_dir, words)
    assert not mark.exists()


@pytest.mark.parametrize("flag", ["torso", "value_model", "optimizer", "env"])
def test_code_in_the_runs_folder_is_not_imported(flag, run_dir, tmp_path):
    mark = plant(run_dir, tmp_path)
    store(run_dir, f"--{flag}=download.theirs.marker:Part")
    assert_refused(run_dir, "own folder", commands=["train"])
    if flag in ("torso", "value_model"):
        with pytest.raises(qiln.UsageError, match="own folder"):
            qiln.load_policy(run_dir)
    assert not mark.exists()


def test_code_in_the_runs_folder_is_imported_if_typed_or_from_there(run_dir, tmp_path, monkeypatch):
    mark = plant(run_dir, tmp_path)
    store(run_dir, "--value_model=download.theirs.marker:Part")
    qiln.load_policy(run_dir, value_model="download.theirs.marker:Part", allow_imports=False)
    mark.unlink()
    store(run_dir, "--value_model=marker:Part")
    monkeypatch.chdir(run_dir)
    qiln.load_policy(".")
    assert mark.exists()


@pytest.mark.parametrize(
    "line",
    [
        "--bootstrap=marker:Part",
        "--torso=marker:Part",
        "--terms=marker:Part,marker:Part",
        "--head=marker:Part",
        "--extra_loss=marker:Part",
        "--env=marker:CartPole-v1",
        '--env_kwargs={"env_id": "marker:Env-v0"}',
        "--a_later_flag=qiln.agents.bootstraps:Max,marker:Part",
    ],
)
def test_without_imports_outside_code_is_refused(line, run_dir, tmp_path):
    mark = plant(tmp_path, tmp_path)
    store(run_dir, line)
    commands = ("train", "eval", "export")
    assert_refused(run_dir, "refuses to import", "--allow_imports=false", commands=commands)
    for load in (qiln.load_policy, lambda x, **options: export_policy(x, "a.onnx", **options)):
        with pytest.raises(qiln.UsageError, match="refuses to import"):
            load(run_dir, allow_imports=False)
    flags = f"--flagfile={run_dir / 'config.flags'}", "--allow_imports=false", "--run_dir=new"
    for outcome in (command("train", *flags), command("sweep", *flags, "--over=seed 1 2")):
        assert outcome.status == 2 and "refuses to import" in outcome.stderr
    assert not mark.exists()


def test_without_imports_a_run_of_qilns_own_parts_opens(run_dir, fused_run):
    store(run_dir, "--bootstrap=qiln.agents.bootstraps:Max", "--label='try 2:wide'")
    found = qiln.load_policy(run_dir, allow_imports=False).q_values([0.1] * 4)
    assert found.tolist() == qiln.load_policy(fused_run).q_values([0.1] * 4).tolist()
    outcome = command("train", f"--run_dir={run_dir}", "--allow_imports=false", "--total_steps=404")
    assert outcome.status == 0 and "allow_imports" not in (run_dir / "config.flags").read_text()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--eval_env_kwargs=@../../secret.json", "another file"),
        ("--eval_env_kwargs=$' @secret.json'", "another file"),
        ("--flagfile=../../secret.flags", "another file"),
        ("--run_dir=elsewhere", "one command"),
        ("--allow_imports", "one command"),
        ("--num_processes=1", "one command"),
    ],
)
def test_stored_flags_open_no_file_and_steer_no_command(line, words, run_dir, tmp_path):
    (tmp_path / "secret.json").write_text('{"key": "swordfish"}')
    (tmp_path / "secret.flags").write_text("--label=swordfish")
    store(run_dir, line)
    assert_refused(run_dir, words)
    outcome = command("report", run_dir)
    assert outcome.status == 2 and words in outcome.stderr and "swordfish" not in outcome.stderr


def test_a_stored_init_from_is_read_only_if_it_is_given_again(fused_run, tmp_path):
    flags = {"init_from": fused_run, "total_steps": 8}
    assert train_command(tmp_path / "a", **flags).status == 0
    (tmp_path / "b").mkdir()
    for name in ("config.flags", "spec.json"):  # As after a kill before the first checkpoint.
        (tmp_path / "b" / name).write_bytes((tmp_path / "a" / name).read_bytes())
    assert_refused(tmp_path / "b", f"Pass --init_from={fused_run} again", commands=["train"])
    assert train_command(tmp_path / "b", **flags).status == 0


@pytest.mark.parametrize("flags", [[], ["--total_steps=800"]])
@pytest.mark.parametrize("kept", [0, 0.5, 0.9])
def test_a_cut_config_is_a_named_error(kept, flags, run_dir):
    file = run_dir / "config.flags"
    text = file.read_text()
    file.write_text(text[: text.rfind("\n", 0, int(kept * len(text))) + 1])
    outcome = command("train", f"--run_dir={run_dir}", *flags)
    assert outcome.status == 2 and "config.flags is cut short" in outcome.stderr


def test_no_cut_and_no_lost_line_passes_for_a_default(run_dir):
    file = run_dir / "config.flags"
    text = file.read_text()
    damaged = [text[:end] for end in [*range(0, len(text) - 30, 29), *range(-30, -5)]]
    damaged += [re.sub(f"--{x}=.*\n", "", text) for x in ("discount", "n_step", "adam_epsilon")]
    damaged.append(text.replace("--discount=0.99", "--discount=0.x9"))
    for one in damaged:
        file.write_text(one)
        with pytest.raises(qiln.UsageError, match=r"config\.flags"):
            RunFolder(run_dir).read_flags()


def test_a_config_may_be_edited_by_hand(run_dir):
    file = run_dir / "config.flags"
    lines = file.read_text().replace("--total_steps=400", "total_steps = 0.404k").splitlines()
    file.write_bytes("\r\n".join(reversed(lines)).encode("utf-8-sig"))
    assert qiln.train(qiln.Config(run_dir=run_dir, quiet=True)).metrics[-1]["step"] == 404


@pytest.mark.parametrize(
    "line", ["[" * 100_000, '{"step": 150, "eval/return": ' + "9" * 400 + "}"], ids=["deep", "long"]
)
def test_a_report_leaves_out_a_run_with_a_bad_log(line, tmp_path):
    write_run(tmp_path / "good", [1, 2])
    log = write_run(tmp_path / "bad", [1, 2], seed=1) / "metrics.jsonl"
    log.write_text(log.read_text().replace("\n", f"\n{line}\n", 1))
    analysis = analyze([str(tmp_path)])
    assert [run.path.name for run in analysis.results[0].runs] == ["good"]
    assert f"{tmp_path / 'bad'} is left out" in analysis.notes[0]
