"""Features to outputs for each action of each part."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from qiln.networks.layers import Dense, activate
from qiln.networks.settings import NetworkSettings
from qiln.types import Array

_COSINES = 64


def split_parts(x: Array, sizes: tuple[int, ...], axis: int = -1) -> Array:
    """Splits an axis of `sum(sizes)` into `[parts, max(sizes)]`, padded with zeros."""
    axis %= x.ndim
    padded = []
    for part in jnp.split(x, np.cumsum(sizes)[:-1], axis):
        widths = [(0, max(sizes) - part.shape[axis] if i == axis else 0) for i in range(x.ndim)]
        padded.append(jnp.pad(part, widths))
    return jnp.stack(padded, axis)


def duel(value: Array, advantages: Array, sizes: tuple[int, ...]) -> Array:
    """Adds `[..., width]` to `[..., parts, actions, width]`, centred within each part.

    Wang et al. (2016), "Dueling Network Architectures", equation 9; one value serves all parts,
    as in Tavakoli et al. (2018), "Action Branching Architectures", equation 1.
    """
    means = advantages.sum(-2, keepdims=True) / np.reshape(sizes, (-1, 1, 1))
    return value[..., None, None, :] + advantages - means


class Head(nn.Module):
    """Maps `[batch, features]` to float32 `[batch, parts, actions, width]`."""

    settings: NetworkSettings
    sizes: tuple[int, ...]
    width: int
    use_bias: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        outputs = self._stream(x, sum(self.sizes) * self.width).reshape(len(x), -1, self.width)
        outputs = split_parts(outputs, self.sizes, axis=1)
        if self.settings.dueling:
            return duel(self._stream(x, self.width), outputs, self.sizes)
        return outputs

    @nn.nowrap
    def _stream(self, x: Array, features: int) -> Array:
        for size in self.settings.head_sizes:
            x = activate(self.settings, Dense(self.settings, size)(x))
        return Dense(self.settings, features, use_bias=self.use_bias)(x).astype(jnp.float32)


class FractionEmbedding(nn.Module):
    """Turns features `[batch, features]` into a row for each fraction `[batch, N]`.

    Dabney, Ostrovski, Silver and Munos (2018), "Implicit Quantile Networks", equation 4. Its
    frequencies start at 0, as here; Dopamine's start at 1.
    """

    settings: NetworkSettings

    @nn.compact
    def __call__(self, x: Array, fractions: Array) -> Array:
        cosines = jnp.cos(jnp.pi * np.arange(_COSINES) * fractions[..., None])
        embedding = nn.relu(nn.Dense(x.shape[-1], dtype=self.settings.dtype)(cosines))
        return (x[:, None] * embedding).reshape(-1, x.shape[-1])
