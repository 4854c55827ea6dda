"""What a run that has learned nothing says."""

import json

import pytest

from qiln.runs.advice import advice_for
from qiln.runs.diagnosis import Symptom
from tests.support.runs import TASKS, train

pytestmark = pytest.mark.usefixtures("shared_random_play")

# Every action pays the same here, so no policy beats random play.
HOPELESS = {"env": TASKS + "Constant", "eval_episodes": 5, "total_steps": 8, "num_seeds": 2}


@pytest.mark.slow
def test_a_new_and_a_continued_run_warn_once_for_all_seeds(tmp_path, caplog):
    train(tmp_path, **HOPELESS)
    stored = json.loads((tmp_path / "seed_1/random_play.json").read_text())
    assert (stored["mean"], stored["std"], stored["length"]) == (5, 0, 5)
    train(tmp_path, **HOPELESS | {"total_steps": 16})
    first, second = (text for text in caplog.messages if "final policy" in text)
    assert first == second
    assert first.startswith(
        "The final policy of 2 of the 2 seeds is no better than random play: 5 against 5 for seed "
        "0, 5 against 5 for seed 1.\nIn a new run, try:\n  --agent=allround"
    )

    caplog.clear()
    (tmp_path / "seed_0/random_play.json").unlink()  # The first release wrote none.
    (tmp_path / "seed_1/random_play.json").write_text("{")
    train(tmp_path, **HOPELESS | {"total_steps": 16})
    assert "final policy" not in caplog.text and "seed_1/random_play.json" in caplog.text


def test_the_advice_fits_the_symptom_and_leaves_out_what_is_in_use():
    plain = {"agent": "dqn", "exploration": "epsilon_greedy", "eval_epsilon": 0.0}
    plain |= {"bootstrap": "max", "returns": "n_step"}
    allround = plain | {"agent": "allround", "exploration": "epsilon_repeat", "advantage_weight": 1}
    flags = ["allround", "epsilon_repeat", "=advantage", "_weight", "=best", "--eval_epsilon"]
    flags.append("--agent=bootstrapped_dqn or --agent=rnd")

    def named(symptom, values):
        text = "\n".join(advice_for({symptom}, values))
        return [flag for flag in flags if flag in text]

    assert named(Symptom.NO_BETTER_THAN_RANDOM, plain) == ["allround", "epsilon_repeat", flags[-1]]
    assert named(Symptom.NO_BETTER_THAN_RANDOM, allround | {"rnd_weight": 0.1}) == []
    assert named(Symptom.FAR_BELOW_BEST, plain) == ["allround", "=advantage", "=best"]
    for other in ({"bootstrap": "soft"}, {"returns": "rollout_lambda"}):
        assert named(Symptom.FAR_BELOW_BEST, plain | other) == ["allround", "=best"]
    assert named(Symptom.WORSE_THAN_EXPLORING, allround) == ["_weight", "--eval_epsilon"]
