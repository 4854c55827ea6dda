"""The package as users get it: built, installed, and run away from the checkout."""

import os
import subprocess
import sys

import pytest

from tests.support.runs import ROOT, as_flags, reproducible_lines, tiny


def files_of(root):
    paths = (path.relative_to(root) for path in (root / "qiln").rglob("*") if path.is_file())
    return {path for path in paths if "__pycache__" not in path.parts}


@pytest.mark.slow
def test_the_wheel_trains_a_shipped_preset(tmp_path):
    target = tmp_path / "site"

    def python(*arguments, folder=tmp_path):
        options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(target)}, "text": True}
        return subprocess.check_output([sys.executable, *arguments], **options)

    python("-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}", folder=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    options = ["--no-deps", "--no-index", "--no-compile", f"--target={target}"]
    python("-m", "pip", "install", *options, wheel)

    assert python("-c", "import qiln; print(qiln.__file__)").startswith(str(target))
    assert {path.name.partition("-")[0] for path in target.iterdir()} <= {"bin", "Scripts", "qiln"}
    assert files_of(target) == files_of(ROOT)

    flags = as_flags(tiny("run", env=None, agent=None))
    python("-m", "qiln", "train", "--flagfile=cartpole_c51", *flags)
    last = reproducible_lines(tmp_path / "run")[-1]
    assert last["step"] == 400 and last["learner/updates"] > 0
