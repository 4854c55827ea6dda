"""Compares the games with the original `minatar` package, by feeding both the same numbers."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qiln.envs.device.minatar import GAMES
from qiln.envs.device.registry import load_device_env
from qiln.envs.settings import EnvSettings

pytest.importorskip("pgx")


class Dice:
    """Stands in for the original's generator, and answers with the given uniform numbers."""

    def __init__(self, numbers):
        self.numbers = iter(numbers)

    def rand(self, *shape):
        return next(self.numbers)

    def randint(self, low, high=None, size=None):
        low, high = (0, low) if high is None else (low, high)
        return low + np.int64(next(self.numbers) * (high - low))


def dice_for(name, original, uniform):
    if name == "freeway":
        return Dice([uniform, uniform * 5 % 1])
    if name == "seaquest" and original.e_spawn_timer:
        return Dice(uniform[3:])
    return Dice(uniform)


def lock_step(name, steps, choose, prepare=lambda original, state: state):
    """Plays both, and yields the original after each step. `prepare` may alter both."""
    pytest.importorskip("minatar")
    ours = GAMES[name](sticky_action_prob=0)
    ours._draw = lambda uniform: uniform
    reset, step = jax.jit(ours.reset), jax.jit(ours.step)
    original = importlib.import_module(f"minatar.environments.{name}").Env()
    random, ended = np.random.default_rng(0), True
    for _ in range(steps):
        uniform = random.random(1 + ours.draws, np.float32)
        original.random = dice_for(name, original, uniform[1:])
        if ended:
            original.reset()
            (state, observation), ended = reset(uniform), False
        else:
            state = prepare(original, state)
            action = choose(original, random)
            state, observation, reward, ended, _ = step(state, np.int32(action), uniform)
            assert (reward, ended) == original.act(action)
        np.testing.assert_array_equal(observation, original.state())
        yield original


def at_random(original, random):
    return random.integers(6)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "breakout" else pytest.mark.thorough)
        for name in GAMES
    ],
)
def test_lock_step_with_the_original(name):
    assert sum(game.terminal for game in lock_step(name, 2600, at_random)) >= 1


@pytest.mark.slow
def test_seaquest_through_long_dives_and_crowded_levels():
    def choose(game, random):
        if game.oxygen < 160 and game.e_spawn_speed > 1:  # At the last level, the oxygen runs out.
            return 2
        inwards = {2: 3, 7: 1}.get(game.sub_x)  # Enemies enter at the edges.
        return 4 if game.sub_y < 2 else inwards or random.choice([1, 2, 3, 4, 4, 5, 5, 5])

    def keep_alive(original, state):
        """Provides divers, and clears the submarine's neighbourhood."""
        game, last_action = state
        original.diver_count = max(original.diver_count, 5)

        def is_near(x, y):
            return abs(x - original.sub_x) + abs(y - original.sub_y) <= 2

        for name in ("e_bullets", "e_fish", "e_subs"):
            vars(original)[name] = [x for x in vars(original)[name] if not is_near(*x[:2])]
        enemies = jax.device_get(game.enemies)
        x, shot_x = (
            np.where(is_near(x, enemies.bodies.y), -1, x)
            for x in (enemies.bodies.x, enemies.shot_x)
        )
        enemies = enemies._replace(bodies=enemies.bodies._replace(x=x), shot_x=shot_x)
        return game._replace(rescued=np.int32(original.diver_count), enemies=enemies), last_action

    seen = [
        (x.terminal, x.oxygen, x.e_spawn_speed)
        for x in lock_step("seaquest", 5000, choose, keep_alive)
    ]
    assert (True, -1, 1) in seen


def test_a_tenth_of_the_actions_stick():
    game = GAMES["breakout"]()
    keys = jax.random.split(jax.random.key(0), 20_000)

    def paddle(key):
        state, _ = game.reset(key)
        return game.step(state, jnp.int32(3), key)[0][0]["_pos"] - state[0]["_pos"]

    assert np.mean(jax.jit(jax.vmap(paddle))(keys) == 0) == pytest.approx(0.1, abs=0.01)


def test_breakout_as_training_and_a_video_see_it():
    env = load_device_env("minatar/breakout", {}, EnvSettings())
    (leaf,) = env.spec.observations
    assert (env.suite, env.spec.action_sizes) == ("minatar", (6,))
    assert (leaf.kind, leaf.shape, leaf.dtype) == ("picture", (10, 10, 4), "bool")
    state, step = jax.jit(env.reset)(jax.random.key(0))
    cells = env.render(state)[16::32, 16::32]
    lit = (cells != cells[0, 0]).any(axis=-1)
    np.testing.assert_array_equal(lit, step.observation["observation"].any(axis=-1))
