"""A recurrent core of your own: the minimal GRU of Feng et al. (2024).

qiln train --env=jax/CartPole-v1 --core=examples.own_core:MinimalGRU --memory_size=32
"""

import flax.linen as nn
import jax.numpy as jnp


class MinimalGRU(nn.RNNCellBase):
    """Any Flax RNN cell will do. qiln stores its state in replay, and resets it in each episode."""

    memory_size: int = 64
    gate_bias: float = -2.0  # The gate starts nearly shut, so that memories start out long.

    @nn.compact
    def __call__(self, memory, x):
        gate = nn.sigmoid(nn.Dense(self.memory_size)(x) + self.gate_bias)
        candidate = nn.Dense(self.memory_size)(x)
        memory = (1 - gate) * memory + gate * candidate
        return memory, memory  # The next state, and the output.

    def initialize_carry(self, rng, input_shape):
        return jnp.zeros((*input_shape[:-1], self.memory_size))

    @property
    def num_feature_axes(self):
        return 1
