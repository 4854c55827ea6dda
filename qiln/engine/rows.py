"""The rows that the actor makes and replay keeps."""

from typing import Any

import jax
import jax.numpy as jnp

from qiln.agents.returns import Extras
from qiln.agents.terms.base import Row
from qiln.engine.clock import global_indices
from qiln.engine.q_function import QFunction
from qiln.networks.encoders import as_users_see
from qiln.types import Array, Axis, Spec, TimeStep


def make_row(
    q: QFunction, timestep: TimeStep, action: Array, carry: Array | None, extras: Extras
) -> dict[str, Any]:
    """One step `[envs, ...]` as the ring keeps it. `carry` is the one from before the step."""
    return {
        # Flat, so that no back end is tempted to pad or transpose the whole ring.
        "observation": {name: x.reshape(len(x), -1) for name, x in timestep.observation.items()},
        "reward": q.scale_reward(timestep.reward),
        "discount": timestep.discount,
        "first": timestep.first,
        "last": timestep.last,
        "mask": timestep.mask,
        "action": action,
        "carry": carry,
        "extras": extras,
        "fields": {},  # By term.
    }


def scale_extras(q: QFunction, extras: Extras, factor: Array | float) -> Extras:
    """Converts the values among a row's extras between replay's units and the learner's."""
    return extras | {name: factor * extras[name] for name in q.settings.returns.scaled_extras}


def view_rows(spec: Spec, rows: dict[str, Any], reward_factor: Array | float = 1.0) -> Row:
    """Stored rows `[...]` as terms see them. `fields` holds those of every term, by its name."""
    observation = {
        leaf.name: rows["observation"][leaf.name].reshape(*rows["last"].shape, *leaf.shape)
        for leaf in spec.observations
    }
    return Row(
        as_users_see(observation),
        reward_factor * rows["reward"],
        **{name: rows[name] for name in ("discount", "first", "last", "action")},
        fields=rows["fields"],
        is_logged=rows["is_logged"] if "is_logged" in rows else jnp.zeros_like(rows["last"]),
    )


def env_ranks(num_envs: int, axis_name: Axis) -> Array:
    """The global indices of this device's environments, scaled to run from 0 to 1."""
    return global_indices(num_envs, axis_name) / max(num_envs * jax.lax.axis_size(axis_name) - 1, 1)


def blank(frames: Array, earlier: Array) -> Array:
    """Zeroes the frames of an earlier episode. `earlier` covers the leading axes of `frames`."""
    earlier = earlier.reshape(earlier.shape + (1,) * (frames.ndim - earlier.ndim))
    return jnp.where(earlier, jnp.zeros((), frames.dtype), frames)
