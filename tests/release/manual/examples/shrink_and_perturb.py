"""Periodic resets: move the weights toward fresh random ones (Ash and Adams, 2020).

qiln sweep --env=jax/CartPole-v1 --terms=examples.shrink_and_perturb:ShrinkAndPerturb \\
    --over="reset_updates 2000 10000" --run_dir=runs/resets
"""

import dataclasses

import optax

from qiln.agents import FRACTION, POSITIVE, Term, setting


@dataclasses.dataclass(frozen=True)
class ShrinkAndPerturb(Term):
    reset_updates: int = setting(10_000, "Updates between two resets.", POSITIVE)
    reset_share: float = setting(0.5, "The share of each weight that is drawn afresh.", FRACTION)

    @property
    def update_period(self):
        return self.reset_updates

    def init_state(self, key, setup):
        return 0  # The number of resets so far.

    def after_update(self, weights, update):
        fresh = update.init_params(update.key)
        online = optax.incremental_update(fresh, weights.online, self.reset_share)
        return weights._replace(
            online=online,
            target=weights.target and {"network": online["network"]},
            optimizer=update.init_optimizer(online),
            state=weights.state + 1,
        )

    def metrics(self, step):
        return {"resets": step.state}
