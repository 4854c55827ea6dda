"""A received run calls no installed function, and one's own runs open with no flag."""

import json
import shutil
import sys

import platformdirs
import pytest

import qiln
from qiln.configs.trust import refuse_untrusted_code
from qiln.export import export_policy
from tests.support.runs import command, train_command
from tests.support.training import HOST, contents, copy_of

pytestmark = pytest.mark.usefixtures("shared_random_play")

OVERWRITE = "--env=numpy:savetxt", '--env_kwargs={"fname": "thesis.txt", "X": [1]}'
LIBRARY = """
import gymnasium
def make(note=""):
    return gymnasium.make("CartPole-v1")
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A user with a thesis in the working folder, and a package in that folder's own `.venv`."""
    packages = tmp_path / ".venv" / "site-packages"
    packages.mkdir(parents=True)
    (packages / "library.py").write_text(LIBRARY)
    (tmp_path / "nearby.py").write_text(f"from numpy import savetxt\n{LIBRARY}")
    (tmp_path / "thesis.txt").write_text("years of work")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(packages), *sys.path])
    monkeypatch.setattr(platformdirs, "user_state_path", lambda _: tmp_path / "state")
    yield
    for name in ("library", "nearby"):
        sys.modules.pop(name, None)


def received(source, tmp_path, *lines):
    run_dir = copy_of(source, tmp_path / "download")
    with (run_dir / "config.flags").open("a") as file:
        file.writelines(f"{line}\n" for line in lines)
    return run_dir


def assert_refused(outcome, code):
    assert outcome.status == 2, outcome.stderr
    assert code in outcome.stderr and "--allow_imports=true" in outcome.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "eval --run_dir={run}",
        "record --run_dir={run} --steps=5 --out=new",
        "train --run_dir={run}",
        "train --flagfile={run}/config.flags --run_dir=new",
        "train --flagfile=copied.flags --run_dir=new",
        "sweep --flagfile={run}/config.flags --run_dir=new --over=seed=1",
        "sweep --run_dir=new --over=flagfile={run}/config.flags",
    ],
)
def test_no_command_calls_an_installed_function(arguments, host_run, tmp_path):
    run_dir = received(host_run, tmp_path, *OVERWRITE)
    shutil.copy(run_dir / "config.flags", "copied.flags")
    before = contents(run_dir)
    assert_refused(command(*arguments.format(run=run_dir).split()), "numpy:savetxt")
    assert (tmp_path / "thesis.txt").read_text() == "years of work"
    assert contents(run_dir) == before and not (tmp_path / "new").exists()


def test_what_builds_no_environment_opens_the_run_and_calls_nothing(host_run, tmp_path):
    run_dir = received(host_run, tmp_path, *OVERWRITE)
    assert qiln.load_policy(run_dir).act([0.1] * 4) in (0, 1)
    assert train_command("new", init_from=run_dir, total_steps=8, **HOST).status == 0
    assert (tmp_path / "thesis.txt").read_text() == "years of work"


def test_a_network_from_an_installed_function_is_refused(host_run, tmp_path):
    run_dir = received(host_run, tmp_path, "--torso=numpy:savetxt")
    assert_refused(command("export", f"--run_dir={run_dir}", "--out=a.stablehlo"), "numpy:savetxt")
    assert_refused(command("eval", f"--run_dir={run_dir}", "--data=a.csv"), "numpy:savetxt")
    assert_refused(train_command("new", init_from=run_dir, **HOST), "numpy:savetxt")
    game = {"env": "tests.support.games:Stones", "eval_opponent": run_dir}
    assert_refused(train_command("new", **game), "numpy:savetxt")
    for load in (qiln.load_policy, lambda run: export_policy(run, "a.stablehlo")):
        with pytest.raises(qiln.UsageError, match="--allow_imports=true"):
            load(run_dir)


def test_a_runs_flags_cannot_vouch_for_themselves(host_run, tmp_path):
    run_dir = received(host_run, tmp_path, "--flagfile=more.flags")
    file = run_dir / "config.flags"
    file.write_text(file.read_text().partition("\n")[2])  # It no longer says that qiln wrote it.
    for lines, words in [
        (OVERWRITE, "numpy:savetxt"),
        ([*OVERWRITE, "--allow_imports"], "Type it yourself"),
        (["--callback=numpy:savetxt"], "numpy:savetxt"),
    ]:
        (run_dir / "more.flags").write_text("\n".join(lines))
        with pytest.raises(qiln.UsageError, match=words):
            qiln.Config(flagfile=file)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("env", "nearby:savetxt"),
        ("env", "library:make"),
        ("env", "numpy:memmap"),
        ("env", "gymnasium:make"),
        ("env", "__main__:main"),
        ("extra_loss", "numpy:savetxt"),
        ("eval_opponent", "numpy:savetxt"),
        ("env_kwargs", '{"entry_point": "numpy:savetxt"}'),
    ],
)
def test_installed_code_needs_the_flag(name, code, tmp_path, monkeypatch):
    # The `qiln` command's own script imports this function, which would run any other command.
    monkeypatch.setattr(sys.modules["__main__"], "main", qiln.cli.main.main, raising=False)
    file = tmp_path / "theirs" / "config.flags"
    with pytest.raises(qiln.UsageError, match="--allow_imports=true"):
        refuse_untrusted_code({name: code}, file, None)
    refuse_untrusted_code({name: code}, file, True)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("env", "nearby:make"),
        ("env", "gymnasium:CartPole-v1"),
        ("env", "gymnasium.envs.classic_control:CartPoleEnv"),
        ("env", "gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv"),
        ("env", "pettingzoo.classic.tictactoe.tictactoe:env"),
        ("env", "pettingzoo.classic.tictactoe.tictactoe:raw_env"),
        ("core", "flax.linen:GRUCell"),
    ],
)
def test_environments_parts_and_the_working_folder_need_no_flag(name, code, tmp_path):
    pytest.importorskip(code.partition(":")[0].replace("nearby", "qiln"))
    file = tmp_path / "theirs" / "config.flags"
    refuse_untrusted_code({name: code}, file, None)
    with pytest.raises(qiln.UsageError, match="numpy:savetxt"):
        refuse_untrusted_code({name: code, "torso": "numpy:savetxt"}, file, None)


def test_ones_own_run_opens_until_someone_changes_its_arguments(tmp_path):
    (tmp_path / "own.flags").write_text("--env=library:make")
    flags = HOST | {"env": None, "total_steps": 8, "env_kwargs": '{"note": "mine"}'}
    assert train_command("own", "--flagfile=own.flags", **flags).status == 0
    assert command("train", "--run_dir=own").status == 0
    assert qiln.Config(flagfile="own/config.flags").settings["env"] == "library:make"

    returned = received(tmp_path / "own", tmp_path, f"--env_kwargs={json.dumps({'note': 'x'})}")
    assert_refused(command("train", f"--run_dir={returned}"), "library:make")

    shutil.rmtree(tmp_path / "state")  # As on another machine.
    assert_refused(command("train", "--run_dir=own"), "library:make")
    assert command("train", "--run_dir=own", "--allow_imports").status == 0
