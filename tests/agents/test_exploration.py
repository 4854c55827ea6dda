import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from qiln.agents import Situation
from qiln.agents.exploration import Boltzmann, EpsilonGreedy
from tests.support import agents, references

VALUES, MASK = np.float32([[1, 9, 3, 2]]), np.array([[True, False, True, True]])


def probabilities(exploration, step, rank=0.0):
    situation = Situation(np.float32(step), np.float32(rank))
    return jax.jit(exploration.probabilities)(VALUES, MASK, situation)[0]


@pytest.mark.parametrize(
    ("decay", "step", "epsilon"),
    [("linear", 0, 1), ("linear", 500, 0.55), ("linear", 9e9, 0.1), ("exponential", 1000, 0.43109)],
)
def test_epsilon_is_shared_among_allowed_actions(decay, step, epsilon):
    found = probabilities(EpsilonGreedy(1.0, 0.1, 1_000, decay, 0.0), step)
    assert_allclose(found, np.array([1, 0, 1, 1]) * epsilon / 3 + [0, 0, 1 - epsilon, 0], 1e-4)


def test_boltzmann_cools_on_its_schedule():
    powers = np.exp([0.5, -np.inf, 1.5, 1])  # At temperature 2.
    assert_allclose(probabilities(Boltzmann(3.0, 1.0, 100), 50), powers / powers.sum(), 1e-5)


def act_once(envs, **flags):
    """Actions and entropies of many environments in one state. Both parts have the same values."""
    spec = agents.make_spec(agents.states(1), sizes=(4, 4), masked=True)
    agent = agents.make_agent(spec, envs, replay="uniform", replay_capacity=8 * envs, **flags)
    state = agents.blank_state(agent)
    table = agents.as_table(state.learner.online, np.tile(VALUES, 2))
    step = agents.script([0], masks=np.tile(MASK, 2))
    step = jax.tree.map(lambda x: np.repeat(x[0], envs, 0), step)
    act = jax.jit(lambda state: agent.act(state, step)[1:])
    return jax.device_get(act(agents.with_networks(state, table, table)))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"epsilon_end": 0.6}, [0.2, 0, 0.6, 0.2]),
        ({"exploration": "greedy"}, [0, 0, 1, 0]),
        (
            {"exploration": "boltzmann", "boltzmann_end": 2.0, "boltzmann_steps": 0},
            references.softmax([0.5, -np.inf, 1.5, 1]),
        ),
        (
            {"exploration": "soft_policy", "bootstrap": "soft", "temperature": 1.0},
            references.softmax([1, -np.inf, 3, 2]),
        ),
    ],
)
def test_the_actor_draws_each_part_by_its_probabilities_and_never_a_masked_action(flags, expected):
    actions, entropies = act_once(20_000, **flags)
    pairs = np.bincount(actions @ [4, 1], minlength=16) / len(actions)
    assert (actions != 1).all()
    assert_allclose(pairs, np.outer(expected, expected).ravel(), atol=0.015)
    assert_allclose(entropies, 2 * references.entropy(expected), 1e-5)


def test_each_environment_can_have_an_epsilon_of_its_own():
    _, entropies = act_once(8, epsilon_end=0.4, epsilon_spread=7.0)
    policies = [references.epsilon_greedy(VALUES[0], MASK[0], 0.4**n) for n in range(1, 9)]
    assert_allclose(entropies, [2 * references.entropy(p) for p in policies], 1e-3)


def repeated_actions(masks, first_again=None, envs=4_000, rewards=None, **flags):
    """Actions `[time, envs]` of epsilon_repeat in one state, whose best allowed action is 2."""
    spec, time = agents.make_spec(agents.states(1), sizes=(4,), masked=True), len(masks)
    flags |= {"exploration": "epsilon_repeat", "replay_capacity": 8 * envs}
    agent = agents.make_agent(spec, envs, **flags)
    state = agents.blank_state(agent)
    table = agents.as_table(state.learner.online, VALUES)
    steps = agents.script([0] * time, rewards, {first_again - 1: 0} if first_again else {}, masks)
    steps = jax.tree.map(lambda x: np.repeat(x, envs, 1), steps)
    return np.asarray(
        agents.play(agent, agents.with_networks(state, table, table), steps)[1][..., 0]
    )


def test_a_random_action_repeats_for_a_length_from_the_zeta_distribution():
    actions = repeated_actions([MASK[0]] * 4, epsilon_end=0.3, max_repeat=3, envs=20_000)
    assert_allclose(np.bincount(actions[0]) / 20_000, [0.1, 0, 0.8, 0.1], atol=0.01)
    # Lengths 1, 2 and 3 have probabilities 36, 9 and 4 in 49. A new draw gives action 0 one in ten.
    after_zero = actions[1:, actions[0] == 0] == 0
    twice = 13 / 49 + 36 / 49 * 0.1
    thrice = 4 / 49 + 9 / 49 * 0.1 + 36 / 49 * 0.1 * twice
    assert_allclose(
        [after_zero[0].mean(), after_zero[:2].all(0).mean()], [twice, thrice], atol=0.03
    )


def test_a_repeat_ends_with_its_episode_and_when_the_mask_forbids_it():
    masks = [[1, 0, 0, 0], [1, 0, 1, 0], [0, 0, 0, 1], [1, 0, 0, 1], [1, 0, 0, 1]]
    flags = {"epsilon_end": 1.0, "repeat_exponent": 1e-9, "max_repeat": 1_000}  # Long repeats.
    actions = repeated_actions(masks, first_again=4, **flags)
    assert_allclose((actions == 0).mean(1), [1, 1, 0, 0, 0.5], atol=0.03)
    assert (actions[2] == 3).all()


@pytest.mark.parametrize(("stops", "last_share"), [(True, 0.25), (False, 1)])
def test_a_repeat_may_cost_from_its_start_but_ends_when_its_reward_falls(stops, last_share):
    flags = {"epsilon_end": 1.0, "repeat_exponent": 1e-9, "max_repeat": 10_000}
    flags |= {"rewards": [0, -3, -3, -1, -2], "stop_costly_repeats": stops}
    actions = repeated_actions([[1, 1, 1, 1]] * 5, **flags)
    assert_allclose((actions == actions[0]).mean(1), [1, 1, 1, 1, last_share], atol=0.03)


def test_only_a_share_of_the_episodes_has_repeats():
    flags = {"epsilon_end": 1.0, "repeat_exponent": 1e-9, "max_repeat": 10_000}
    actions = repeated_actions([[1, 1, 1, 1]] * 8, repeat_share=0.25, **flags)
    assert (actions == actions[0]).all(0).mean() == pytest.approx(0.25, abs=0.03)
