"""An auxiliary loss: predict each action's reward from the Q-network's features.

qiln train --env=jax/CartPole-v1 --terms=examples.reward_prediction:RewardPrediction
"""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp

from qiln import losses
from qiln.agents import NOT_NEGATIVE, Term, setting


@dataclasses.dataclass(frozen=True)
class RewardPrediction(Term):
    """A linear layer of its own, which also trains the layers that make the features."""

    prediction_weight: float = setting(1.0, "The weight of the reward's error.", NOT_NEGATIVE)

    def init_params(self, key, setup):
        (num_actions,) = setup.action_sizes
        return nn.Dense(num_actions).init(key, jnp.zeros(setup.feature_size))

    def losses(self, step):
        return {"reward": self.prediction_weight * self.error(step) ** 2}

    def metrics(self, step):
        return {"reward_error": jnp.abs(self.error(step))}

    def error(self, step):
        num_actions = step.transition.now.mask.shape[-1]
        rewards = nn.Dense(num_actions).apply(step.params, step.features)
        return losses.select(rewards, step.row.action[0]) - step.reward
