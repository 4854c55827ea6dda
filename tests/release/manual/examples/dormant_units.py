"""A metric of your own: the share of dormant units in the last hidden layer.

qiln train --env=jax/CartPole-v1 --terms=examples.dormant_units:DormantUnits
"""

import dataclasses

import jax.numpy as jnp

from qiln.agents import NOT_NEGATIVE, Term, setting


@dataclasses.dataclass(frozen=True)
class DormantUnits(Term):
    """Sokar et al. (2023), "The Dormant Neuron Phenomenon in Deep Reinforcement Learning"."""

    dormant_threshold: float = setting(
        0.1, "A unit is dormant up to this share of its layer's mean activity.", NOT_NEGATIVE
    )

    def metrics(self, step):
        activity = step.batch_mean(jnp.abs(step.features))  # [units]
        return {"dormant_share": jnp.mean(activity <= self.dormant_threshold * activity.mean())}
