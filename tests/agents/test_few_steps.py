"""Resets, the schedules of n and the discount, self-prediction, and a target that acts."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qiln
from qiln.agents import Update, Weights, Window
from qiln.agents.returns import NStep
from qiln.agents.terms.resets import Resets
from qiln.configs.resolve import read_request, resolve_flags
from qiln.engine.clock import Keys
from qiln.runs.trees import flatten
from qiln.training.job import make_job
from tests.support import agents
from tests.support.runs import tiny, train
from tests.support.training import assert_same_run, copy_of, saved_state, shared_random_play

TABLE = agents.make_spec(agents.states(5), sizes=(2,))
# The first episode is truncated at row 5, and the second terminates at row 8.
SEEN, PAID = [0, 1, 2, 3, 4, 1, 2, 0, 3, 1, 4, 2], [0, 1, 2, 4, 8, 16, 0, 32, 64, 0, 1, 1]
STEPS = agents.script(SEEN, PAID, ends={5: 1, 8: 0})


def random_like(tree, rng):
    return jax.tree.map(lambda x: (1 + rng.random(x.shape)).astype(x.dtype), tree)


def scorer(agent, rows):
    @jax.jit
    def score(state):
        state, actions = agents.play(agent, state, STEPS)
        batch, keys = agents.read(agent, state, rows), Keys.spread(agents.key(), len(rows))
        gradient, outcome, _ = agent.learner.gradient(state.learner, batch, keys, jnp.float32(0))
        return outcome.scores, gradient, actions[:, 0]

    return lambda state: jax.device_get(score(state))


def test_the_schedules_are_geometric():
    returns = NStep(3, anneal_updates=100, n_step_start=12, discount_start=0.9)
    n, discount = returns.annealed(0.999, np.array([0, 50, 100, 10**9]))
    assert n.tolist() == [12, 6, 3, 3]
    assert_allclose(discount, [0.9, 0.99, 0.999, 0.999], 1e-12)


def test_a_schedule_scales_the_stored_discounts_and_keeps_their_sign():
    window = Window(np.zeros(3), np.float32([1, -1, 0]), np.zeros(3, bool), {})
    found = NStep(anneal_updates=9, discount_start=0.5).discounted(window, 0.9, np.uint32(0))
    assert_allclose(found.discount, [0.5, -0.5, 0], 1e-6)


def test_targets_follow_the_schedules_which_start_again_at_each_reset():
    flags = {"anneal_updates": 4, "n_step_start": 4, "discount_start": 0.2, "discount": 0.95}
    agent = agents.make_agent(TABLE, reset_period_updates=10, max_resets=2, **flags)
    state, values, rows = agents.blank_state(agent), 100.0 * np.arange(1, 6), [0, 2, 6]
    table = agents.as_table(state.learner.online, np.repeat(values, 2))
    state, score = agents.with_networks(state, table, table), scorer(agent, rows)

    def slow_target(row, n, discount):
        total, factor = 0.0, 1.0
        for later in range(row + 1, row + n + 1):
            total, factor = total + factor * PAID[later], factor * discount * (later != 8)
            if later in (5, 8):
                break
        return total + factor * values[SEEN[later]]

    start, middle, end = (4, 0.2), (2, 0.8), (1, 0.95)
    phases = {0: start, 2: middle, 4: end, 9: end, 10: start, 22: middle, 30: end}
    for updates, (n, discount) in phases.items():
        state = state._replace(learner=state.learner._replace(updates=np.uint32(updates)))
        expected = [slow_target(row, n, discount) for row in rows]
        assert_allclose(score(state)[0].diagnostics["target"].ravel(), expected, 1e-5)


@pytest.mark.parametrize(
    ("leaf", "flags", "early"),
    [
        (agents.picture(4, 4, 1), {"hidden_sizes": (3,), "core": "gru"}, ("Encoder_0",)),
        pytest.param(
            agents.vector(2),
            {"hidden_sizes": (3, 3), "layer_norm": True},
            ("Dense_0", "LayerNorm_0"),
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_a_reset_changes_exactly_the_weights_and_moments_that_it_should(leaf, flags, early):
    flags = flags | {"spr_weight": 1.0, "rnd_weight": 1.0, "optimizer": "adamw", "num_critics": 2}
    flags |= {"bootstrap": "soft", "learn_temperature": True, "dueling": True}
    rng, agent = np.random.default_rng(0), agents.make_agent(agents.make_spec(leaf), **flags)
    state = random_like(agents.blank_state(agent).learner, rng)
    before = Weights(state.params, state.target.params, state.optimizer, None)
    fresh, term = random_like(state.params, rng), Resets(10, reset_keep=0.75, max_resets=2)

    @jax.jit
    def reset(count):
        init = agent.q.settings.optimizer.init
        return term.after_update(before, Update(count, 0.0, None, {}, lambda _: fresh, init))

    old, new, drawn = flatten(before), flatten(reset(np.uint32(20))), flatten(fresh)
    kinds = set()
    for name, x in old.items():
        tree, _, path = name.partition("/")
        if tree == "optimizer":
            kind, expected = "zero", 0 * x
        elif "/rnd/" in name or "/bootstrap/" in name:
            kind, expected = "spared", x
        elif path.split("/")[2] in early:
            kind, expected = "mixed", 0.75 * x + 0.25 * drawn[path]
        else:
            kind, expected = "fresh", drawn[path]
        assert_allclose(new[name], expected, 1e-6, err_msg=name)
        kinds.add(f"{tree} {kind}")
    assert len(kinds) == 6
    jax.tree.map(assert_array_equal, flatten(reset(np.uint32(30))), old)


@pytest.mark.usefixtures("shared_random_play")
def test_by_default_the_last_reset_has_a_whole_period_to_recover_in(tmp_path, caplog):
    def resets(steps):  # After the warm-up of 32 steps, there is an update in 4.
        config = qiln.Config(**tiny(tmp_path, reset_period_updates=10, total_steps=steps))
        return make_job(config).resolved.texts["max_resets"]

    assert (resets(32 + 4 * 40), resets(32 + 4 * 39), caplog.text) == ("3", "2", "")
    assert resets(32 + 4 * 19) == "0" and "--reset_period_updates=10 has no effect" in caplog.text


@pytest.mark.usefixtures("shared_random_play")
def test_a_command_with_max_resets_auto_continues_its_run(tmp_path):
    flags = {"reset_period_updates": 10, "max_resets": "auto"}
    train(tmp_path, total_steps=32 + 4 * 40, **flags)
    assert train(tmp_path, total_steps=400, **flags).settings["max_resets"] == 3


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, (40_000, 10_000, 10, 0.97)),
        ({"steps_per_update": 0.125}, (40_000, 10_000, 10, 0.97)),
        ({"total_steps": "20k"}, (8_000, 2_000, 10, 0.97)),
        ({"total_steps": 1_000}, (4_000, 500, 10, 0.97)),
        ({"reset_period_updates": 2_000}, (2_000, 500, 10, 0.97)),
        ({"n_step": 20, "discount": 0.9}, (40_000, 10_000, 20, None)),
        ({"discount": 1}, (40_000, 10_000, 10, None)),
    ],
)
def test_bbf_fits_its_schedules_to_the_run(flags, expected):
    request = read_request(qiln.Config(env="jax/CartPole-v1", agent="bbf", **flags))
    values = resolve_flags(request.given, request.recipe).values
    names = ("reset_period_updates", "anneal_updates", "n_step_start", "discount_start")
    assert tuple(values[name] for name in names) == expected


def test_self_prediction_agrees_with_a_worked_example_and_a_slow_reference():
    spec, rows = agents.make_spec(agents.states(5), sizes=(2, 3)), [0, 1, 3, 7]
    agent = agents.make_agent(spec, hidden_sizes=(4,), spr_weight=3.0, spr_horizon=3)
    rng, state, score = np.random.default_rng(0), agents.blank_state(agent), scorer(agent, rows)
    online = agents.scrambled(state.learner.online._replace(params=state.learner.params), rng)
    target = agents.scrambled(state.learner.target, rng)
    model = online.params["self_prediction"]

    def dense(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    def features(variables, row):
        layer = variables.params["network"]["Critic_0"]["Dense_0"]
        return np.maximum(dense(layer, np.eye(5)[SEEN[row]]), 0)

    def slow_loss(row):
        latent, total = features(online, row), 0.0
        for now in range(row, row + 3):
            if now in (5, 8):
                break
            latent = (latent - latent.min()) / (np.ptp(latent) + 1e-5)
            x = np.concatenate([latent, *np.eye(3)[actions[now]]])
            latent = np.maximum(dense(model["output"], np.maximum(dense(model["hidden"], x), 0)), 0)
            guess, truth = dense(model["predictor"], latent), features(target, now + 1)
            total += 2 - 2 * guess @ truth / np.linalg.norm(guess) / np.linalg.norm(truth)
        return total

    scores, _, actions = score(agents.with_networks(state, online, target))
    assert_allclose(scores.losses["spr"].ravel(), [slow_loss(row) for row in rows], 1e-4)

    # Only this loss reaches the hidden layer, once the head's weights are 0.
    critic = online.params["network"]["Critic_0"]
    critic["Head_0"] = optax.tree.zeros_like(critic["Head_0"])
    gradient = score(agents.with_networks(state, online, target))[1]
    assert np.abs(gradient["network"]["Critic_0"]["Dense_0"]["kernel"]).max() > 0.01

    # A guess at 60 degrees from the truth costs 1 for each state that is left in the episode.
    model["predictor"] = {"kernel": np.zeros((4, 4), np.float32), "bias": np.float32([7, 0, 0, 0])}
    target = target._replace(params=jax.tree.map(np.ones_like, target.params))
    scores = score(agents.with_networks(state, online, target))[0]
    assert_allclose(scores.losses["spr"].ravel(), [3, 3, 2, 1], 1e-5)


@pytest.mark.parametrize("with_target", [False, True])
def test_the_network_that_acts(with_target):
    agent = agents.make_agent(TABLE, exploration="greedy", act_with_target=with_target)
    state = agents.blank_state(agent)
    tables = (agents.as_table(state.learner.online, np.tile(x, 5)) for x in ([1, 0], [0, 1]))
    state = agents.with_networks(state, *tables)
    assert_array_equal(jax.jit(lambda x: agents.play(agent, x, STEPS)[1])(state), with_target)


@pytest.mark.slow
def test_a_target_that_acts_is_the_saved_policy_and_both_networks_resume(tmp_path):
    flags = {"act_with_target": True, "target_period_updates": 1_000, "learning_rate": 0.1}
    flags |= {"checkpoint_every": 200, "eval_every": 200, "replay": "uniform"}
    with shared_random_play():
        train(tmp_path / "whole", **flags)
        train(tmp_path / "half", **flags, total_steps=200)
        train(resumed := copy_of(tmp_path / "half", tmp_path), **flags)
    assert_same_run(resumed, tmp_path / "whole")

    # The target is never updated here, so the policy is still the first network.
    middle, end = (saved_state(tmp_path / name) for name in ("half", "whole"))
    kernel = "params/network/Critic_0/Dense_0/kernel"
    online = f"learner/agent/learner/online/{kernel}"
    assert np.abs(end[online] - middle[online]).max() > 0.1
    for which in ("latest", "best"):
        policy = qiln.load_policy(tmp_path / "whole", which)
        found = policy.params["Critic_0"]["Dense_0"]["kernel"]
        assert_array_equal(found, middle[f"policy/{kernel}"])
