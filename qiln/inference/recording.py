"""Plays a policy or a user's controller in one environment, and yields its episodes."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from qiln.data.fields import read_actions
from qiln.data.logs import Episode
from qiln.engine.actor import Actor
from qiln.engine.q_function import Variables
from qiln.envs import codec
from qiln.envs.base import DeviceEnv, HostEnvs, HostSource
from qiln.envs.endings import LONGEST_EPISODE
from qiln.envs.faults import Fault, find_faults
from qiln.envs.host.stepper import explain
from qiln.errors import QilnError, RunError, Stopped, UsageError
from qiln.inference.evaluation import Evaluator, episode_keys
from qiln.types import Array, PyTree, Spec, TimeStep

_STREAM = 100_000  # Evaluation uses the streams below, so it starts from none of these states.
_WORTH_KEEPING = 100  # Steps of an unfinished episode. A task that never ends has no other kind.


class Player(Protocol):
    def __call__(self, timestep: TimeStep, place: np.ndarray) -> np.ndarray:
        """Maps a step `[1, ...]` to an action `[1, branches]`. `place` is as in evaluation."""


class PolicyPlayer:
    """A trained policy, acting as it does in evaluation."""

    def __init__(self, evaluator: Evaluator, variables: Variables) -> None:
        device = jax.local_devices()[0]
        self._choose, self._variables = (
            evaluator.jit(evaluator.choose),
            jax.device_put(variables, device),
        )
        self._state = jax.device_put(Actor(evaluator.q).initial_state(1), device)

    def __call__(self, timestep: TimeStep, place: np.ndarray) -> np.ndarray:
        self._state, action, _ = self._choose(self._variables, self._state, timestep, place)
        return np.asarray(action)


class Controller:
    """A user's function from an observation, and the mask if it takes one, to an action."""

    def __init__(self, function: Any, flag: str, spec: Spec, epsilon: float, seed: int) -> None:
        self._function, self._flag, self._spec, self._epsilon = function, flag, spec, epsilon
        self._random = np.random.default_rng(seed)
        if not callable(function) or inspect.isclass(function):
            raise UsageError(f"{flag} must be a function from an observation to an action.")
        signature = inspect.signature(function)
        self._mask_names = {"mask", "action_mask"} & signature.parameters.keys()
        try:
            signature.bind(None, **dict.fromkeys(self._mask_names))
        except TypeError as error:
            raise UsageError(
                f"{flag} must take an observation, and may take an argument `mask`: {error}."
            ) from error

    def __call__(self, timestep: TimeStep, place: np.ndarray) -> np.ndarray:
        sizes = np.array(self._spec.action_sizes)
        mask = np.ones(sizes.sum(), bool) if timestep.mask is None else timestep.mask[0]
        if timestep.last[0]:
            return np.zeros((1, len(sizes)), np.int32)
        action = self._ask(timestep, mask, sizes)
        for branch, allowed in enumerate(np.split(mask, sizes.cumsum()[:-1])):
            if self._random.random() < self._epsilon:
                action[0, branch] = self._random.choice(np.flatnonzero(allowed))
        return action

    def _ask(self, timestep: TimeStep, mask: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        spec, subject = self._spec, self._flag
        values = {x.path: timestep.observation[x.name][0].copy() for x in spec.observations}
        if spec.mask_source == "observation":
            values[(codec.MASK_KEY,)] = mask.copy()
        try:
            options = {name: mask.copy() for name in self._mask_names}
            given = self._function(codec.nest(values), **options)
        except Exception as error:
            raise RunError(f"{subject} failed: {explain(error)}") from error
        try:
            arrays = {
                x.path: np.array([codec.value_at(given, x.path)], float) for x in spec.actions
            }
            action = read_actions(spec, codec.nest(arrays), lambda *_: "Its action")
            is_valid = bool(((action >= 0) & (action < sizes)).all())
        except (LookupError, TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise RunError(f"{subject} returned {given!r:.80}, which is not in the action space.")
        if not mask[action[0] + sizes.cumsum() - sizes].all():
            raise RunError(
                f"{subject} returned {given!r:.80}, which the mask forbids. A function with an "
                "argument `mask` gets the allowed actions."
            )
        return action


class Cap(NamedTuple):
    """The steps after which an episode is cut off.

    A cap that is not firm is for episodes that never end. As in evaluation, the first one to reach
    it is played much further, in case the environment has a time limit that it does not declare.
    """

    steps: int
    is_firm: bool


def play_episodes(
    source: DeviceEnv | HostSource,
    player: Player,
    seed: int,
    steps: int,
    cap: Cap,
    on_step: Callable[[], None],
) -> Generator[Episode, None, None]:
    """Plays at most `steps` steps, so the last episode may be cut off.

    If `on_step` or the environment raises in a long first episode, that one is yielded first.
    """
    rows, count, is_first = list[Episode](), 0, True
    longest = cap.steps if cap.is_firm else max(cap.steps, LONGEST_EPISODE)
    with contextlib.closing(_OneEnvironment(source, seed)) as env:
        try:
            while steps:
                place = np.array([seed, count % 2**32, _STREAM], np.uint32)
                timestep = env.advance(rows[-1].actions if rows else None, place)
                if (code := find_faults(source.spec, timestep, np)[0]) and Fault(code).is_fatal:
                    raise RunError(f"While recording, {Fault(code).cause}. {Fault(code).advice}")
                if rows:
                    steps -= 1
                    on_step()
                action, count = player(timestep, place), count + 1
                rows.append(Episode(timestep, action))
                if len(rows) > longest and not timestep.last[0]:
                    rows, longest = rows[: cap.steps + 1], cap.steps
                    env.abandon_episode()
                elif steps and not timestep.last[0]:
                    continue
                episode, rows, is_first = _joined(rows), [], False
                yield episode
        except (QilnError, Stopped):
            if is_first and len(rows) > _WORTH_KEEPING:
                yield _joined(rows)
            raise


def _joined(rows: list[Episode]) -> Episode:
    episode: Episode = jax.tree.map(lambda *arrays: np.concatenate(arrays), *rows)
    return episode


class _OneEnvironment:
    """Steps one environment, on the device or on the host."""

    def __init__(self, source: DeviceEnv | HostSource, seed: int) -> None:
        self._source, self._seed, self._streams = source, seed, itertools.count(_STREAM)
        self._state: PyTree = None
        self._envs: HostEnvs | None = None
        self._step_on_device = jax.jit(self._traced_step)

    def advance(self, action: np.ndarray | None, place: np.ndarray) -> TimeStep:
        """Takes a step `[1, ...]`. There is no action before an episode's first."""
        if action is None:
            action = np.zeros((1, len(self._source.spec.action_sizes)), np.int32)
        if isinstance(self._source, DeviceEnv):
            self._state, timestep = self._step_on_device(self._state, action, place)
            timestep = jax.tree.map(np.asarray, timestep)
        elif self._envs:
            self._envs.send(action)
            timestep = self._envs.receive()
        else:
            stream = next(self._streams)
            self._envs = self._source.open(range(stream, stream + 1), self._seed, "evaluation")
            timestep = self._envs.reset()
        return TimeStep(*timestep)._replace(info=None)

    def abandon_episode(self) -> None:
        self.close()
        self._state = self._envs = None

    def close(self) -> None:
        if self._envs:
            self._envs.close()

    def _traced_step(self, state: PyTree, action: Array, place: Array) -> tuple[PyTree, TimeStep]:
        env, key = self._source, episode_keys(place, 1).items[0]
        assert isinstance(env, DeviceEnv)
        state, timestep = env.reset(key) if state is None else env.step(state, action[0], key)
        return state, jax.tree.map(lambda x: x[None], timestep)
