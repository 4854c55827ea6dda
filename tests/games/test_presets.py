"""The strength of the presets, and a policy's way out of qiln."""

import argparse

import numpy as np
import pytest

import qiln
from scripts import self_play
from tests.support.runs import command


class Preferring:
    """Takes the first allowed move of its list."""

    def __init__(self, *moves):
        self.moves = moves

    def act(self, observation, mask):
        return next(move for move in self.moves if mask[move])


def test_the_referees_see_a_poor_player_lose():
    pytest.importorskip("pyspiel")
    assert self_play.lost_lines(Preferring(*range(9))) > 100
    assert self_play.against_tree_search(Preferring(*range(7)), 200, 4)["losses"] == 4


@pytest.mark.learning
def test_tic_tac_toe_loses_no_line_of_play(tmp_path):
    (figures,) = self_play.tic_tac_toe(argparse.Namespace(runs=tmp_path))
    assert figures["lost_lines"].count(0) >= 9


@pytest.mark.learning
def test_connect_four_holds_its_own_against_tree_search(tmp_path):
    options = argparse.Namespace(runs=tmp_path, seeds=[1, 2, 3], simulations=[1_000], games=200)
    assert np.median([figures["score"] for figures in self_play.connect_four(options)]) >= 0.5


@pytest.mark.parametrize(
    ("steps", "wins"),
    [
        pytest.param(2_000, 0, marks=pytest.mark.slow),
        pytest.param(200_000, 190, marks=pytest.mark.learning),
    ],
)
def test_pettingzoos_connect_four_exports_to_onnx_with_its_mask(steps, wins, tmp_path):
    pytest.importorskip("jax2onnx")
    runtime = pytest.importorskip("onnxruntime")
    game = pytest.importorskip("pettingzoo").make("aec", "classic/connect_four-v3")
    flags = {"total_steps": steps, "num_devices": 1, "eval_episodes": 200 * bool(wins)}
    env = "pettingzoo:classic/connect_four-v3"
    result = qiln.train(qiln.Config(env=env, run_dir=tmp_path / "run", quiet=True, **flags))
    assert not wins or result.metrics[-1]["eval/wins"] >= wins
    path = tmp_path / "policy.onnx"
    assert command("export", f"--run_dir={result.run_dir}", f"--out={path}").status == 0

    session, draws = runtime.InferenceSession(path), np.random.default_rng(0)
    game.reset(seed=0)
    while not (seen := game.last())[2]:
        board, mask = seen[0]["observation"], seen[0]["action_mask"].astype(bool)
        assert result.policy.act(seen[0]) == result.policy.act(seen[0], mask)
        for _ in range(2):  # The second time, the best move is forbidden.
            inputs = {"observation.observation": board[None], "mask": mask[None]}
            (action,) = session.run(["action"], inputs)[0]
            assert mask[action] and action == result.policy.act(seen[0], mask)
            mask[action] = mask.sum() == 1
        game.step(draws.choice(np.flatnonzero(seen[0]["action_mask"])))
