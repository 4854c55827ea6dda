import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from qiln.replay import Draw, Prioritized, Uniform
from tests.support.agents import AXIS, SPLIT, on_devices

SQUARE_ROOTS = {"priority_exponent": 0.5, "importance_exponent": 0.5, "importance_norm": "max"}


def holding(sampler, priorities):
    stored = {"priorities": jnp.asarray(priorities, float), "largest": jnp.ones(len(priorities))}
    return sampler.from_stored(stored, None)


def draw_from(sampler, priorities, step=0.0, batch_size=600):
    def draw(keys):
        return sampler.sample(holding(sampler, priorities), keys, jnp.float32(step), 0, ())

    return jax.device_get(jax.jit(draw)(jax.random.split(jax.random.key(0), batch_size)))


def weights_by_row(draw):
    return np.bincount(draw.row, draw.weight) / np.bincount(draw.row)


@pytest.mark.parametrize("fan_out", [4, 128])
def test_shares_and_the_papers_weights(fan_out):
    draw = draw_from(Prioritized(tree_fan_out=fan_out, **SQUARE_ROOTS), [[1, 2, 3]])
    assert_allclose(np.bincount(draw.row), [100, 200, 300], atol=1)
    assert_allclose(weights_by_row(draw), [1, 0.707, 0.577], atol=1e-3)


@pytest.mark.parametrize("batch_size", [1, 4, 64])
def test_by_default_every_item_counts_alike_whatever_its_priority(batch_size):
    sampler, priorities = Prioritized(), np.random.default_rng(0).choice([0.03, 0.3, 3], (1, 3_000))

    def draw(keys):
        return sampler.sample(holding(sampler, priorities), keys, jnp.float32(0), 0, ())

    keys = jax.random.split(jax.random.key(0), (2**19 // batch_size, batch_size))
    draws = jax.device_get(jax.jit(jax.vmap(draw))(keys))
    counted = np.bincount(draws.row.ravel(), draws.weight.ravel(), minlength=3_000)
    by_priority = [counted[priorities[0] == x].mean() for x in (0.03, 0.3, 3)]
    assert_allclose(by_priority, np.mean(by_priority), rtol=0.05)


def test_by_default_weights_have_a_mean_of_one_and_no_priority_vanishes():
    sampler = Prioritized()
    assert_allclose(weights_by_row(draw_from(sampler, [[1, 2, 3]])), [2, 1, 2 / 3], 0.01)
    draw = Draw(jnp.zeros(2, int), jnp.arange(2), jnp.ones(2))
    state = sampler.update_priorities(holding(sampler, [[1, 1]]), draw, jnp.array([1e-5, 2]), ())
    assert_allclose(sampler.to_stored(state)["priorities"], [[0.03, 2]])


def test_the_importance_exponent_rises_to_one():
    sampler = Prioritized(importance_exponent=0.4, importance_steps=100, importance_norm="max")
    for step, exponent in [(50, 0.7), (500, 1)]:
        weights = weights_by_row(draw_from(sampler, [[1, 2, 3]], step))
        assert_allclose(weights, np.array([1.0, 2, 3]) ** -exponent, 1e-5)


def test_priority_is_the_root_of_the_loss_by_default():
    losses = np.float32([[4], [0]])
    assert_allclose(Prioritized().priorities(losses, 9 + losses, losses >= 0), [2, 1e-5], 1e-5)


def test_a_sequence_mixes_the_maximum_and_mean_of_its_valid_steps():
    sampler = Prioritized(priority_source="td_error", priority_exponent=0.9, priority_max_share=0.9)
    errors, valid = np.float32([[1, -5, 99, 3]]), np.array([[True, True, False, True]])
    assert_allclose(sampler.priorities(0 * errors, errors, valid), (0.9 * 5 + 0.1 * 3) ** 0.9, 1e-5)


def test_new_items_get_the_largest_priority_ever_seen_on_any_device():
    sampler = Prioritized(importance_norm="max")

    def rescore_and_admit(priority):
        state, zero = holding(sampler, [[1, 0, 0, 1]]), jnp.zeros(1, int)
        for value in (priority, priority / 100):
            state = sampler.update_priorities(state, Draw(zero, zero, jnp.ones(1)), value, AXIS)
        state = sampler.admit(state, 1, jnp.array([True]), 3)
        state = sampler.admit(state, 2, jnp.array([False]), 3)
        return sampler.to_stored(state)["priorities"]

    priorities = on_devices(2, rescore_and_admit, SPLIT, SPLIT)(np.float32([2, 7]))
    assert_allclose(priorities, [[0.02, 7, 0, 0], [0.07, 7, 0, 0]], 1e-6)


@pytest.mark.parametrize("devices", [1, 2])
def test_unequal_shards_count_as_on_one_device(devices):
    sampler = Prioritized(**SQUARE_ROOTS)

    def draw(priorities, keys):
        draw = sampler.sample(holding(sampler, priorities), keys, jnp.float32(0), 0, AXIS)
        return 2 * (draw.env + jax.lax.axis_index(AXIS)) + draw.row, draw.weight

    keys = jax.random.split(jax.random.key(0), 256)
    items, weights = on_devices(devices, draw, SPLIT, SPLIT)(np.float32([[1, 1], [9, 9]]), keys)
    # Strata miss an item's exact share by less than one draw at each of its ends.
    assert_allclose(np.bincount(items, weights) / 256, [0.05, 0.05, 0.15, 0.15], atol=2 / 256)


def test_unequal_uniform_shards_count_every_item_alike():
    sampler = Uniform()

    def draw(usable, keys):
        state = sampler.init(1, 8, 1)
        for row in range(3):
            state = sampler.admit(state, row, usable[:, row], 7)
        return sampler.sample(state, keys, jnp.float32(0), 0, AXIS).weight

    usable = np.array([[True, False, False], [True, True, True]])
    weights = on_devices(2, draw, SPLIT, SPLIT)(usable, jax.random.split(jax.random.key(0), 2))
    assert_allclose(weights, [0.5, 1.5])
