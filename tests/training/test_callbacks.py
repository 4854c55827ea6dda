"""What stops a run, and which step its score is from."""

from concurrent.futures import Future

import jax.numpy as jnp
import numpy as np
import pytest

import qiln
from tests.support.runs import as_flags, command, tiny, train, train_command

pytestmark = pytest.mark.usefixtures("shared_random_play")


@pytest.mark.parametrize("answer", [Future(), "logged", [1], np.ones(2), 0, np.False_])
def test_only_a_true_boolean_or_number_stops_a_run(answer, tmp_path):
    result = train(tmp_path, lambda line: answer, total_steps=8, log_every=4)
    assert not result.stopped and result.metrics[-1]["step"] == 8


@pytest.mark.parametrize("answer", [True, 1, np.True_, np.float32(2), jnp.bool_], ids=str)
def test_a_run_says_that_its_callback_stopped_it(answer, tmp_path, capsys):
    result = train(tmp_path, lambda line: answer(1) if callable(answer) else answer, quiet=False)
    assert result.stopped
    assert "The callback stopped the run at step 100" in capsys.readouterr().err


def test_a_score_from_before_the_last_step_says_so(tmp_path, capsys, caplog):
    score = train(tmp_path, total_steps=208).score
    assert not caplog.text
    result = train(tmp_path, eval_episodes=0, quiet=False)
    assert (result.score, result.seeds[0].score_step) == (score, 208)
    assert "is from step 208" in caplog.text
    assert f"Return at step 208: {score:.5g}" in capsys.readouterr().err
    assert (tmp_path / "best").exists()


SEEN = []


def stop_at_200(line):
    SEEN.append((line["seed"], line["step"]))
    return line["step"] >= 200


def test_the_callback_flag_works_on_a_sweep_and_is_not_stored(tmp_path):
    SEEN.clear()
    flags = as_flags(tiny(tmp_path, callback=f"{__name__}:stop_at_200"))
    assert command("sweep", "--over=seed 3 4", *flags).status == 0
    assert SEEN == [(3, 100), (3, 200), (4, 100), (4, 200)]
    assert "callback" not in (tmp_path / "seed=3/config.flags").read_text()


def test_the_flag_and_the_argument_are_both_called(tmp_path):
    lines, config = [], qiln.Config(**tiny(tmp_path, callback=lambda line: line["step"] == 200))
    assert qiln.train(config, lines.append).stopped
    assert [line["step"] for line in lines] == [100, 200]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("stop_at_200", "takes a function, as module:name"),
        (f"{__name__}:SEEN", "takes a function"),
        (f"{__name__}:stop_at_20", "Did you mean stop_at_200?"),
        (f"{__name__}:test_a_run_says_that_its_callback_stopped_it", "must take one argument"),
    ],
)
def test_a_wrong_callback_is_refused_before_the_first_step(name, words, tmp_path):
    outcome = train_command(tmp_path / "run", callback=name)
    assert outcome.status == 2 and words in outcome.stderr and not (tmp_path / "run").exists()


def test_settings_are_available_as_dicts(tmp_path):
    config = qiln.Config(**tiny(tmp_path, total_steps="0.2k", seed=3, agent="double_dqn"))
    given = config.settings
    assert (given["total_steps"], given["hidden_sizes"]) == (200, (16,)) and "discount" not in given
    assert qiln.Config(**given).settings == given
    assert qiln.Config(v_min="-1").settings == {"v_min": -1.0}

    used = qiln.train(config.replace(agent="dqn")).settings
    assert (used["seed"], used["discount"], used["reward_scale"]) == (3, 0.99, None)
    assert "run_dir" not in used
    assert qiln.train(qiln.Config(**used, run_dir=tmp_path)).settings == used
