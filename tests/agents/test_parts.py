"""Worked examples of bootstraps, value models and regularizers."""

import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from qiln.agents import Atoms, Estimates, Transition, bootstraps, value_models
from qiln.agents.terms import regularizers
from qiln.agents.terms.temperature import LearnedTemperature

LN3 = math.log(3)
# At temperature 2 the target's softmax is [1/4, 0, 3/4], and the online one [3/4, 0, 1/4].
STATE = Estimates(
    online=np.float32([[2 * LN3 + 1, 50, 1]]),
    target=np.float32([[0, 50, 2 * LN3]]),
    mask=np.array([[True, False, True]]),
    action=np.array([0]),
)
STEP = Transition(STATE, STATE, np.float32([[0.9, 0, 0.1]]), {})
ENTROPY = math.log(4) - 0.75 * LN3


@pytest.mark.parametrize(
    ("bootstrap", "policy", "value_bonus", "reward_bonus"),
    [
        (bootstraps.Max(double=False), [0, 0, 1], 0, 0),
        (bootstraps.Max(double=True), [1, 0, 0], 0, 0),
        (bootstraps.Advantage(False, 0.5), [0, 0, 1], 0, -LN3),
        (bootstraps.Taken(), [1, 0, 0], 0, 0),
        (bootstraps.Expected(), [0.9, 0, 0.1], 0, 0),
        (bootstraps.Soft(False, 2.0, False), [0.25, 0, 0.75], 2 * ENTROPY, 0),
        (bootstraps.Soft(True, 2.0, False), [0.75, 0, 0.25], 2 * ENTROPY, 0),
        (bootstraps.Munchausen(False, 2.0, False), [0.25, 0, 0.75], 2 * ENTROPY, -0.9),
        (
            bootstraps.Munchausen(False, 2.0, False, munchausen_scale=0.5, munchausen_floor=-9.0),
            *([0.25, 0, 0.75], 2 * ENTROPY, math.log(0.25)),
        ),
    ],
)
def test_bootstraps(bootstrap, policy, value_bonus, reward_bonus):
    @jax.jit
    def run(step):
        chosen = bootstrap.policy(step)
        return jnp.hstack(
            [chosen[0], bootstrap.value_bonus(step, chosen), bootstrap.reward_bonus(step)]
        )

    assert_allclose(run(STEP), [*policy, value_bonus, reward_bonus], 1e-5)


def temperature_slope(log_temperature, state):
    def loss(x):
        params = {"log_temperature": x}
        step = types.SimpleNamespace(transition=STEP._replace(now=state), params=params)
        return LearnedTemperature(1.0, entropy_target=0.5).losses(step)["temperature"]

    return jax.jit(jax.grad(loss))(log_temperature)


def test_the_entropy_target_counts_allowed_actions_only():
    assert temperature_slope(math.log(2), STATE) == pytest.approx(ENTROPY - math.log(2) / 2, 1e-5)


def test_tied_actions_do_not_push_the_temperature_down_for_ever():
    tied = STATE._replace(online=np.zeros((1, 3), np.float32))
    assert temperature_slope(0.0, tied) > 0
    assert temperature_slope(-100.0, tied) <= 0


def test_categoricals_mix_probabilities_and_quantiles_mix_locations():
    policy = np.float32([0.25, 0.75])
    atoms = Atoms(*np.float32([[[0, 4], [0, 4]], [[1, 0], [0, 1]]]))
    assert_allclose(value_models.Categorical().mix(atoms, policy), [[0, 4], [0.25, 0.75]])
    assert_allclose(value_models.Histogram().mix(atoms, policy), [[3], [1]])
    atoms = Atoms(*np.float32([[[0, 4], [8, 12]], [[0.5, 0.5]] * 2]))
    assert_allclose(value_models.Quantiles(2).mix(atoms, policy), [[6, 10], [0.5, 0.5]])


def test_implicit_fractions_are_uniform_with_a_key_and_midpoints_without():
    assert_allclose(value_models.ImplicitQuantiles(2).queries(None), [0.25, 0.75])
    drawn = jax.jit(value_models.ImplicitQuantiles(1_000, exact_mean=False).queries)(
        jax.random.key(0)
    )
    assert_allclose(np.sort(drawn), np.linspace(0, 1, 1_000), atol=0.08)
    assert (np.diff(drawn) < 0).any()
    stratified = 1_000 * jax.jit(value_models.ImplicitQuantiles(1_000).queries)(jax.random.key(0))
    assert_allclose(stratified - np.arange(1_000), drawn, atol=1e-3)


@pytest.mark.parametrize(("margin", "penalty"), [(0.9, 1), (1.1, 0)])
def test_regularizers(margin, penalty):
    params = {"network": {"layer": {"kernel": np.float32([[3, 4]]), "bias": np.float32([9, 9])}}}
    step = types.SimpleNamespace(transition=STEP._replace(params=params))
    terms = regularizers.TargetConstraint(3.0, margin).losses(step)
    terms |= regularizers.EntropyBonus(5.0, 2.0).losses(step)
    terms |= regularizers.L2Penalty(0.1).losses(step)
    expected = {"constraint": 3 * penalty, "entropy": -5 * ENTROPY, "l2": 1.25}
    assert terms == pytest.approx(expected, 1e-5)
