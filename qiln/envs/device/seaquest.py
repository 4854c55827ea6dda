"""The rules of MinAtar's Seaquest (Young and Tian, 2019), as arithmetic on whole arrays.

pgx's version loops over its lists of objects, which takes longer than the learner does. Here each
kind of object has fixed slots, newest first. An object whose `x` is off the screen is gone.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from qiln.types import Array

SIDE = 10
FULL_OXYGEN, MOST_DIVERS = 200, 6
# Steps between events.
RELOAD, ENEMY_RELOAD, DIVER_WAIT, DIVER_PERIOD, FIRST_ENEMY_PERIOD = 5, 10, 5, 30, 20
LEFT, UP, RIGHT, DOWN, FIRE = range(1, 6)
FRONT, BACK, SHOT, TRAIL, ENEMY_SHOT, FISH, ENEMY_SUB, OXYGEN, RESCUED, DIVER = range(10)
_GONE = -1


class Movers(NamedTuple):
    """Objects that cross the screen along a row. Each array is int32 `[slots]`."""

    x: Array
    y: Array
    heading: Array  # 1 is to the right, and -1 to the left.
    wait: Array  # Steps until the next move.

    @classmethod
    def none(cls, slots: int) -> "Movers":
        return cls(*(jnp.full(slots, value, jnp.int32) for value in (_GONE, 0, 0, 0)))

    @property
    def present(self) -> Array:
        return (self.x >= 0) & (self.x < SIDE)

    def at(self, x: Array, y: Array) -> Array:
        return self.present & (self.x == x) & (self.y == y)

    def moved(self, wait: Array | int = 0) -> "Movers":
        due = self.wait == 0
        x = self.x + self.heading * (due & self.present)
        return self._replace(x=x, wait=jnp.where(due, wait, self.wait - 1))

    def without(self, gone: Array) -> "Movers":
        return self._replace(x=jnp.where(gone, _GONE, self.x))


class Enemies(NamedTuple):
    """Fish and submarines, `[slots]`. A shot leaves the screen before its owner has reloaded."""

    bodies: Movers
    is_sub: Array
    reload: Array
    shot_x: Array

    @property
    def shots(self) -> Movers:
        return self.bodies._replace(x=self.shot_x, wait=jnp.zeros_like(self.shot_x))


class Game(NamedTuple):
    """Each scalar is int32."""

    x: Array
    y: Array
    heading: Array
    oxygen: Array
    rescued: Array
    level: Array  # Surfacings so far.
    reload: Array
    enemy_timer: Array
    diver_timer: Array
    shots: Movers
    divers: Movers
    enemies: Enemies

    @property
    def enemy_wait(self) -> Array:
        return jnp.maximum(5 - self.level // 2, 2)


def start() -> Game:
    # At the highest level an enemy enters on every step, and takes 30 to cross.
    bodies, zero = Movers.none(32), jnp.int32(0)
    return Game(
        x=jnp.int32(5),
        y=zero,
        heading=jnp.int32(-1),
        oxygen=jnp.int32(FULL_OXYGEN),
        rescued=zero,
        level=zero,
        reload=zero,
        enemy_timer=jnp.int32(FIRST_ENEMY_PERIOD),
        diver_timer=jnp.int32(DIVER_PERIOD),
        shots=Movers.none(2),
        divers=Movers.none(2),
        enemies=Enemies(bodies, is_sub=bodies.present, reload=bodies.wait, shot_x=bodies.x),
    )


def advance(game: Game, action: Array, uniform: Array) -> tuple[Game, Array, Array]:
    """Takes five uniform numbers. Returns the next state, the reward and whether the game ends."""
    was_under = game.y > 0
    game = _rescue(_steer(_spawn(game, uniform), action))
    game, kills, is_hit = _fight(game)

    surfaces = was_under & (game.y == 0)
    ends = is_hit | (game.oxygen <= 0) | (surfaces & (game.rescued == 0))
    refills = surfaces & (game.rescued != 0)
    delivers = refills & (game.rescued == MOST_DIVERS)
    reward = kills + delivers * _gauge(game)
    game = game._replace(
        oxygen=jnp.where(refills, FULL_OXYGEN, game.oxygen - (game.y > 0)),
        # Each surfacing costs a diver, even after a delivery. The original then counts -1 too.
        rescued=jnp.where(delivers, 0, game.rescued) - refills,
        level=game.level + refills,
    )
    return game, reward, ends


def observe(game: Game) -> Array:
    """Returns bool `[10, 10, 10]`: rows, columns and channels."""
    bodies, columns = game.enemies.bodies, jnp.arange(SIDE)

    def trail(movers: Movers) -> Array:
        return jnp.where(movers.present, movers.x - movers.heading, _GONE)

    is_rescued = (columns >= SIDE - 1 - game.rescued) & (columns < SIDE - 1)
    marks: list[tuple[Array | int, Array, Array | int]] = [
        (game.y, game.x, FRONT),
        (game.y, game.x - game.heading, BACK),
        (game.shots.y, game.shots.x, SHOT),
        (game.divers.y, game.divers.x, DIVER),
        (game.divers.y, trail(game.divers), TRAIL),
        (bodies.y, bodies.x, jnp.where(game.enemies.is_sub, ENEMY_SUB, FISH)),
        (bodies.y, trail(bodies), TRAIL),
        (bodies.y, game.enemies.shot_x, ENEMY_SHOT),
        (SIDE - 1, jnp.where(columns < _gauge(game), columns, _GONE), OXYGEN),
        (SIDE - 1, jnp.where(is_rescued, columns, _GONE), RESCUED),
    ]
    cells = jnp.hstack(
        [jnp.where((x >= 0) & (x < SIDE), (y * SIDE + x) * 10 + kind, -1) for y, x, kind in marks]
    )
    blank = jnp.zeros(SIDE * SIDE * 10, bool)
    lit = blank.at[cells].set(True, mode="drop", wrap_negative_indices=False)
    return lit.reshape(SIDE, SIDE, 10)


def _spawn(game: Game, uniform: Array) -> Game:
    enemy, bodies = _entering(uniform[0], uniform[2], game.enemy_wait), game.enemies.bodies
    is_blocked = (bodies.present & (bodies.y == enemy.y) & (bodies.heading != enemy.heading)).any()
    newcomer = Enemies(enemy, uniform[1] < 1 / 3, jnp.int32(ENEMY_RELOAD), jnp.int32(_GONE))
    enemy_due, diver_due = game.enemy_timer == 0, game.diver_timer == 0
    enemy_period = jnp.maximum(FIRST_ENEMY_PERIOD - game.level, 1)
    return game._replace(
        enemies=_push(game.enemies, newcomer, enemy_due & ~is_blocked),
        divers=_push(game.divers, _entering(uniform[3], uniform[4], DIVER_WAIT), diver_due),
        enemy_timer=jnp.where(enemy_due, enemy_period, game.enemy_timer) - 1,
        diver_timer=jnp.where(diver_due, DIVER_PERIOD, game.diver_timer) - 1,
    )


def _steer(game: Game, action: Array) -> Game:
    fires = (action == FIRE) & (game.reload == 0)
    sideways = jnp.int32(action == RIGHT) - (action == LEFT)
    return game._replace(
        x=(game.x + sideways).clip(0, SIDE - 1),
        y=(game.y + (action == DOWN) - (action == UP)).clip(0, SIDE - 2),
        heading=jnp.where(sideways == 0, game.heading, sideways),
        reload=(jnp.where(fires, RELOAD, game.reload) - 1).clip(min=0),
        shots=_push(game.shots, Movers(game.x, game.y, game.heading, jnp.int32(0)), fires),
    )


def _rescue(game: Game) -> Game:
    divers = game.divers.moved(DIVER_WAIT)
    touch = game.divers.at(game.x, game.y) | divers.at(game.x, game.y)
    aboard = touch & (game.rescued + jnp.cumsum(touch) <= MOST_DIVERS)
    return game._replace(divers=divers.without(aboard), rescued=game.rescued + aboard.sum())


def _fight(game: Game) -> tuple[Game, Array, Array]:
    """Shots move, and then enemies. Also returns the kills, and whether the player is hit."""
    enemies, player, slots = game.enemies, (game.x, game.y), len(game.enemies.is_sub)
    # Of enemies in one cell, a shot hits the last in this order, and the first runs into a shot.
    order = jnp.arange(slots) + slots * ~enemies.is_sub
    shots, before, shot_down = _collide(game.shots.moved(), enemies.bodies, order, True)
    after = before.moved(game.enemy_wait)
    is_hit = (before.at(*player) | after.at(*player)).any()

    fires = before.present & enemies.is_sub & (enemies.reload == 0)
    enemies = enemies._replace(
        reload=jnp.where(fires, ENEMY_RELOAD, enemies.reload - 1),
        shot_x=jnp.where(fires, after.x, enemies.shot_x),
    )
    flown = enemies.shots.moved()
    is_hit |= (enemies.shots.at(*player) | flown.at(*player)).any()

    is_exposed = (before.wait == 0) & ~after.at(*player)
    shots, after, ran_in = _collide(shots, after, -order, is_exposed)
    enemies = enemies._replace(bodies=after, shot_x=flown.x)
    return game._replace(shots=shots, enemies=enemies), shot_down + ran_in, is_hit


def _collide(
    shots: Movers, bodies: Movers, order: Array, is_exposed: Array | bool
) -> tuple[Movers, Movers, Array]:
    """Each shot removes the highest in `order` of its cell. No two shots ever share a cell."""
    meet = bodies.at(shots.x[:, None], shots.y[:, None]) & is_exposed  # [shots, enemies]
    highest = jnp.max(meet * order, 1, keepdims=True, initial=-2 * len(order), where=meet)
    killed, spent = (meet & (order == highest)).any(0), meet.any(1)
    return shots.without(spent), bodies.without(killed), spent.sum()


def _entering(side: Array, row: Array, wait: Array | int) -> Movers:
    """One object at an edge, from two uniform numbers."""
    x, heading = jnp.where(side < 1 / 2, 0, SIDE - 1), jnp.where(side < 1 / 2, 1, -1)
    return Movers(x, 1 + jnp.int32(8 * row), heading, jnp.int32(wait))


_Slots = TypeVar("_Slots", Movers, Enemies)


def _push(slots: _Slots, newest: _Slots, wanted: Array) -> _Slots:
    """The oldest slot is dropped. By then its object has always left the screen."""
    pushed: _Slots = jax.tree.map(
        lambda old, new: jnp.where(wanted, jnp.hstack([new, old[:-1]]), old), slots, newest
    )
    return pushed


def _gauge(game: Game) -> Array:
    return game.oxygen * SIDE // FULL_OXYGEN
