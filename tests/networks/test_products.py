import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from qiln.networks.products import _WORTH_TRANSPOSING, multiply
from tests.support import agents
from tests.support.agents import AXIS, SHARED, SPLIT
from tests.support.seeded import normal

LONG = _WORTH_TRANSPOSING // 16
SHAPES = {"small": (5, 4), "wide": (16, LONG), "tall": (LONG, 16)}  # Of one device's input.

pytestmark = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def factors(rows, width, seeds=()):
    """An input, a kernel, and a weight for each element of their product."""
    rng = np.random.default_rng(0)
    return [normal(rng, *seeds, *shape) for shape in [(rows, width), (width, 3), (rows, 3)]]


def product_and_gradients(x, kernel, weights, axis_name=()):
    def total(x, kernel):
        y = multiply(x, kernel)
        return jax.lax.psum(jnp.sum(y * weights), axis_name), y

    gradients, y = jax.grad(total, (0, 1), has_aux=True)(x, kernel)
    return y, *gradients


def assert_plain(found, *arguments):
    x, kernel, weights = map(np.float64, arguments)
    expected = x @ kernel, weights @ kernel.swapaxes(-1, -2), x.swapaxes(-1, -2) @ weights
    for actual, wanted in zip(found, expected, strict=True):
        assert_allclose(actual, wanted, atol=1e-5 * np.abs(wanted).max())


def test_the_product_and_its_gradients_are_the_plain_ones(shape):
    arguments = factors(*shape)
    assert_plain(jax.jit(product_and_gradients)(*arguments), *arguments)


def test_each_seed_gets_its_own_gradients(shape):
    arguments = factors(*shape, seeds=(2,))
    assert_plain(jax.jit(jax.vmap(product_and_gradients))(*arguments), *arguments)


def test_a_shared_kernels_gradient_is_summed_once_over_devices(shape):
    """`on_devices` leaves `check_vma` on, which is what makes that sum."""
    arguments = factors(4 * shape[0], shape[1])
    run = agents.on_devices(
        4,
        lambda *arguments: product_and_gradients(*arguments, AXIS),
        (SPLIT, SHARED, SPLIT),
        (SPLIT, SPLIT, SHARED),
    )
    assert_plain(run(*arguments), *arguments)
