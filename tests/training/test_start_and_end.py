"""What runs side by side at a run's end, and what the logged speed leaves out."""

import contextlib
import threading
import time

import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from qiln.drivers.compilation import Program
from qiln.envs.settings import EnvSettings
from qiln.envs.sources import open_source
from qiln.inference.evaluation import Evaluator
from qiln.runs.folder import RunFolder
from qiln.training.progress_bar import ProgressBar
from qiln.training.run_writer import RunWriter
from tests.support.runs import train
from tests.support.training import HOST, checkpoint_steps

pytestmark = pytest.mark.usefixtures("shared_random_play")


def test_the_last_evaluation_runs_beside_the_save_and_its_line_follows_it(tmp_path, monkeypatch):
    evaluated, save, play, seen = threading.Event(), RunWriter.save, Evaluator.play, []

    def late_save(*arguments):
        assert evaluated.wait(60)
        time.sleep(0.2)
        save(*arguments)

    def play_and_tell(*arguments):
        episodes = play(*arguments)
        evaluated.set()
        return episodes

    monkeypatch.setattr(RunWriter, "save", late_save)
    monkeypatch.setattr(Evaluator, "play", play_and_tell)
    train(tmp_path, lambda line: seen.append(checkpoint_steps(tmp_path)))
    assert seen == [[], [], [], [400]]


def test_a_simulator_is_evaluated_only_once_the_run_is_saved(tmp_path, monkeypatch):
    save, play, seen = RunWriter.save, Evaluator.play, []
    monkeypatch.setattr(RunWriter, "save", lambda *given: time.sleep(0.3) or save(*given))
    monkeypatch.setattr(
        Evaluator, "play", lambda *given: seen.append(checkpoint_steps(tmp_path)) or play(*given)
    )
    train(tmp_path, **HOST)
    assert seen == [[400]]


@pytest.mark.parametrize(("owner", "name"), [(Evaluator, "play"), (Program, "compiled")])
def test_the_logged_speed_leaves_out_a_pause(owner, name, tmp_path, monkeypatch):
    function, clock, hours = getattr(owner, name), time.perf_counter, []

    def slow(*arguments):
        hours.append(3_600)
        return function(*arguments)

    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(hours))
    monkeypatch.setattr(owner, name, slow)
    train(tmp_path, eval_every=100)
    speeds = [line["time/steps_per_second"] for line in RunFolder(tmp_path).read_metrics()]
    assert hours and len(speeds) == 4 and min(speeds) > 100 / 3_600


def test_the_progress_bar_leaves_out_a_pause(capsys, monkeypatch):
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    progress = ProgressBar(200, 0)
    now = 62
    progress.leave_out(60)
    progress.update(200, None)
    progress.close()
    assert "100 steps/s" in capsys.readouterr().err


def test_evaluation_steps_no_environment_whose_episode_is_done(tmp_path, monkeypatch):
    steps, step, play, lengths = [], CartPoleEnv.step, Evaluator.play, []

    def counted_play(*arguments):
        monkeypatch.setattr(CartPoleEnv, "step", lambda *given: steps.append(1) or step(*given))
        episodes = play(*arguments)
        lengths.extend(episodes.lengths)
        return episodes

    monkeypatch.setattr(Evaluator, "play", counted_play)
    train(tmp_path, eval_episodes=6, eval_epsilon=1, **HOST)
    assert len(set(lengths)) > 2 and len(steps) == sum(lengths)


@pytest.mark.slow
def test_an_emulator_plays_the_same_while_another_stands_still():
    pytest.importorskip("ale_py")
    source = open_source(EnvSettings(env="ALE/Breakout-v5"))

    def frames(indices, done):
        with contextlib.closing(source.open(indices, 0, "evaluation")) as envs:
            steps = [envs.reset()]
            envs.retire(np.array(done))
            for action in [1, 2, 2, 3] * 5:
                envs.send(np.full((len(indices), 1), action, np.int32))
                steps.append(envs.receive())
        return np.stack([step.observation["observation"] for step in steps], 1)

    (still, moving), (alone,) = frames(range(2), [True, False]), frames(range(1, 2), [False])
    np.testing.assert_array_equal(moving, alone)
    assert (still == still[0]).all() and not (moving == moving[0]).all()
