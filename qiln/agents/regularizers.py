"""Terms that are added to the TD loss, each with a weight, and logged apart."""

import dataclasses

import jax
import jax.numpy as jnp

from qiln.agents.views import Transition
from qiln.losses import policies
from qiln.settings import NOT_NEGATIVE, POSITIVE, Needs, setting
from qiln.types import Array


@dataclasses.dataclass(frozen=True)
class Regularizers:
    """A weight of 0 turns a term off."""

    constraint_weight: float = setting(
        0.0, "Weight of a penalty on next values that leave the target network's.", NOT_NEGATIVE
    )
    constraint_margin: float = setting(
        0.0, "That penalty is 0 up to here.", NOT_NEGATIVE, needs=Needs("constraint_weight")
    )
    entropy_weight: float = setting(
        0.0, "Weight of a bonus for the entropy of a softmax over the values.", NOT_NEGATIVE
    )
    entropy_temperature: float = setting(
        1.0, "The temperature of that softmax.", POSITIVE, needs=Needs("entropy_weight")
    )
    l2_weight: float = setting(0.0, "Weight of half the sum of squared kernels.", NOT_NEGATIVE)

    def terms(self, transition: Transition) -> dict[str, Array]:
        """The weighted terms `[]` of one step."""
        table = {
            "constraint": (self.constraint_weight, self._constraint),
            "entropy": (self.entropy_weight, self._negative_entropy),
            "l2": (self.l2_weight, self._l2),
        }
        return {name: weight * term(transition) for name, (weight, term) in table.items() if weight}

    def _constraint(self, transition: Transition) -> Array:
        """After Ohnishi et al. (2019), "Constrained Deep Q-Learning".

        Without the penalty their update is ordinary Q-learning. Here it is still DQN's, since the
        TD target comes from the target network.
        """
        later = transition.later
        online, target = (policies.best_value(q, later.mask) for q in (later.online, later.target))
        penalty = jnp.square(online - target).mean()
        return jnp.where(penalty > self.constraint_margin, penalty, 0)

    def _negative_entropy(self, transition: Transition) -> Array:
        now = transition.now
        policy = policies.softmax(now.online, now.mask, self.entropy_temperature)
        return -policies.entropy(policy).mean()

    def _l2(self, transition: Transition) -> Array:
        leaves = jax.tree.leaves_with_path(transition.params["network"])
        squares = [jnp.square(x).sum() for path, x in leaves if path[-1].key == "kernel"]
        return jnp.stack(squares).sum() / 2
