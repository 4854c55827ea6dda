"""What a sampler is: it picks the rows at which windows start, and says when updates are due."""

import abc
import dataclasses
from fractions import Fraction
from typing import ClassVar, NamedTuple

import jax

from qiln.settings import NOT_NEGATIVE, POSITIVE, between, setting
from qiln.types import Array, Axis, PyTree


class Draw(NamedTuple):
    """Where the windows of a batch start. Each array is `[batch]`."""

    env: Array
    row: Array
    weight: Array  # Multiplies the item's loss.


class Geometry(NamedTuple):
    """The sizes that a sampler plans with."""

    num_envs: int
    batch_size: int
    length: int  # Steps learned from in each window.
    span: int  # Rows that a window touches.


class Plan(NamedTuple):
    """How large a sampler wants the ring, and when it wants updates. A round is a row of steps."""

    rows: int
    warmup_rounds: int
    updates_per_round: Fraction
    period: int = 1  # Updates are held back, and run together once in so many rounds.
    is_periodic: bool = False  # Whether each period's updates need preparing.


class Sampler(abc.ABC):
    """Keeps track of one device's rows. Every array of its state starts with a sharded axis."""

    keeps_priorities: ClassVar[bool] = False

    @abc.abstractmethod
    def plan(self, geometry: Geometry) -> Plan: ...

    @abc.abstractmethod
    def init(self, num_envs: int, rows: int, length: int) -> PyTree: ...

    def admit(self, state: PyTree, opened: Array, usable: Array, closed: Array) -> PyTree:
        """Row `opened` may now be drawn where `usable` `[envs]`, and row `closed` no longer."""
        return state

    def prepare(self, state: PyTree, newest: Array, rows: int, length: int, key: Array) -> PyTree:
        """Runs once before a period's updates. `newest` is the last row with a whole window."""
        return state

    @abc.abstractmethod
    def draw(self, state: PyTree, keys: Array, step: Array, index: Array, axis: Axis) -> Draw:
        """Draws an item for each key, for update number `index` of this period."""

    def priorities(
        self, losses: Array, td_errors: Array | None = None, valid: Array | None = None
    ) -> Array | None:
        """Scores `[batch]` or `[batch, time]` as `[batch]`, if this sampler keeps priorities."""
        return None

    def rescore(self, state: PyTree, draw: Draw, priorities: Array, axis: Axis) -> PyTree:
        return state

    def to_stored(self, state: PyTree) -> PyTree:
        """What a checkpoint keeps: arrays by environment, so that any device count reads them."""
        return state

    def from_stored(self, stored: PyTree, empty: PyTree) -> PyTree:
        """The inverse of `to_stored`. `empty` is what `init` gives."""
        return stored


@dataclasses.dataclass(frozen=True, kw_only=True)
class SteadySampler(Sampler):
    """Draws from a long history, at a steady rate."""

    replay_capacity: int = setting(100_000, "Steps that replay holds.", POSITIVE)
    warmup_steps: int = setting(1_000, "Steps before the first update.", NOT_NEGATIVE)
    steps_per_update: float = setting(
        8.0, "Steps for each update; it may be below 1.", between(0.001, 1_000_000)
    )

    def plan(self, geometry: Geometry) -> Plan:
        steps_per_update = Fraction(self.steps_per_update).limit_denominator(1_000)
        return Plan(
            rows=-(-self.replay_capacity // geometry.num_envs),
            # One more than a window, since an episode's last row starts none.
            warmup_rounds=max(-(-self.warmup_steps // geometry.num_envs), geometry.span),
            updates_per_round=geometry.num_envs / steps_per_update,
        )


def shard_share(mass: Array, axis: Axis) -> Array:
    """Corrects for every device drawing as many items, whatever its share of the total mass."""
    total: Array = jax.lax.pmean(mass, axis)
    return mass / total.clip(min=1e-30)
