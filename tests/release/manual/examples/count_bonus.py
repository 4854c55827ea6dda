"""A reward bonus for states that were seldom seen (Strehl and Littman, 2008).

qiln train --env=FrozenLake8x8-v1 --terms=examples.count_bonus:CountBonus --num_states=64
"""

import dataclasses

import jax.numpy as jnp

from qiln.agents import NOT_NEGATIVE, POSITIVE, Term, setting


@dataclasses.dataclass(frozen=True)
class CountBonus(Term):
    """Counts the visits to each value of a Discrete observation, over all environments."""

    num_states: int = setting(64, "The number of values that an observation can take.", POSITIVE)
    bonus_weight: float = setting(0.1, "The bonus for a state's first visit.", NOT_NEGATIVE)

    def init_state(self, key, setup):
        return jnp.zeros(self.num_states, jnp.int32)

    def observe(self, counts, rows):
        return counts.at[rows.observation].add(1)

    def reward_bonus(self, params, counts, row):
        # It is computed whenever the row is sampled, so old rows lose their bonus too.
        return self.bonus_weight / jnp.sqrt(jnp.maximum(counts[row.observation], 1))

    def metrics(self, step):
        return {"states_seen": jnp.count_nonzero(step.state)}
