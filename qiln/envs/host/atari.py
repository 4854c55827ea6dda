"""Atari games on ale-py's vector environment, whose threads emulate while the device learns."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from qiln.envs import codec
from qiln.envs.base import HostEnvs, HostSource, Purpose
from qiln.envs.host.stepper import IDLE, Stepper, explain
from qiln.envs.host.streams import Streams
from qiln.envs.playback import Playback
from qiln.envs.settings import EnvSettings
from qiln.errors import UsageError, suggest
from qiln.imports import import_extra
from qiln.types import TimeStep

# What --env_kwargs may change, with the defaults. 108,000 frames are 27,000 steps.
PROTOCOL = {
    "frameskip": 4,
    "grayscale": True,
    "img_height": 84,
    "img_width": 84,
    "max_num_frames_per_episode": 108_000,
    "maxpool": True,
    "use_fire_reset": False,
}
# A seeded reset reloads the ROM and holds up every emulator, so it is kept rare.
RESEED_AFTER_STEPS = 30_000
_SCREEN = {"grayscale": False, "img_height": 210, "img_width": 160}


class AtariSource(HostSource):
    """One game. Observations are single frames; rewards are raw."""

    def __init__(self, name: str, kwargs: dict[str, Any], settings: EnvSettings) -> None:
        self._ale_py = import_extra("ale_py", "atari")
        self._ale_py.ALEInterface.setLoggerMode(self._ale_py.LoggerMode.Error)
        if name not in gymnasium.registry:
            games = [known for known in gymnasium.registry if known.startswith("ALE/")]
            raise UsageError(f"There is no Atari game {name!r}.{suggest(name, games)}")
        for key, value in kwargs.items():
            if key not in PROTOCOL:
                raise UsageError(
                    f"Atari takes no keyword argument {key!r}. It takes {', '.join(PROTOCOL)}, "
                    "and has the flags --sticky_actions, --noop_max, --life_loss_ends and "
                    "--full_action_set."
                )
            if type(value) is not type(PROTOCOL[key]) or (type(value) is int and value < 1):
                wanted = "true or false" if type(PROTOCOL[key]) is bool else "a count above 0"
                raise UsageError(f"Atari's {key} must be {wanted}, not {value!r}.")
        self._name, self._options, self._settings = name, PROTOCOL | kwargs, settings

        probe = self._emulators(1, noop_max=0)
        frame = gymnasium.spaces.Box(0, 255, probe.single_observation_space.shape[1:], np.uint8)
        self.spec = codec.spec_from_spaces(frame, probe.single_action_space, channels="last")
        self.suite = "atari"
        frames = self._options["max_num_frames_per_episode"]
        self.time_limit = -(-frames // self._options["frameskip"])
        names = tuple(action.name.lower() for action in probe.ale.get_action_set())
        self.playback = Playback(names, 60 / self._options["frameskip"])

    def open(self, indices: range, seed: int, purpose: Purpose, render: bool = False) -> HostEnvs:
        settings, noop_max = self._settings, self._settings.atari.noop_max
        if purpose == "evaluation" and settings.atari.eval_noop_max is not None:
            noop_max = settings.atari.eval_noop_max
        frames_per_noop = self._options["frameskip"] if settings.atari.noop_unit == "steps" else 1
        limit = max(0, noop_max - 1) * frames_per_noop + 1  # ale-py draws fewer frames than this.

        def emulators(count: int, **changes: Any) -> _Emulators:
            return _Emulators(self._emulators(count, limit, **changes), frames_per_noop)

        # The vector environment cannot draw, so a twin in colour plays the same seeds and actions.
        twin = emulators(1, **_SCREEN) if render else None
        if purpose == "evaluation" and len(indices) > 1:
            games: _Emulators | _Separate = _Separate([emulators(1) for _ in indices])
        else:
            games = emulators(len(indices))
        stepper = _AtariStepper(games, twin, settings)
        return Streams(stepper, self.spec, indices, seed, purpose, settings.env_timeout_seconds)

    def _emulators(self, count: int, noop_max: int, **changes: Any) -> Any:
        try:
            return self._ale_py.AtariVectorEnv(
                gymnasium.registry[self._name].kwargs["game"],
                count,
                num_threads=min(self._settings.num_workers, count),
                repeat_action_probability=self._settings.atari.sticky_actions,
                full_action_space=self._settings.atari.full_action_set,
                noop_max=noop_max,
                stack_num=1,
                reward_clipping=False,
                **self._options | changes,
            )
        except Exception as error:
            raise UsageError(f"Cannot build {self._name}: {explain(error)}") from error


class _Emulators:
    """Adds seeded resets of single emulators to a step of the vector environment."""

    def __init__(self, env: Any, frames_per_noop: int) -> None:
        self._env, self._frames_per_noop = env, frames_per_noop
        self._last: Any = False
        self._seeds: dict[int, int] = {}
        self._stepping = False

    def start(self, actions: NDArray[np.int32], seeds: Mapping[int, int]) -> None:
        count = self._env.num_envs
        self._seeds = {row: seeds[row] for row in sorted(seeds) if row < count}
        self._stepping = len(self._seeds) < count
        if self._stepping:
            self._seeds = {row: seed for row, seed in self._seeds.items() if seed != IDLE}
            self._env.send(actions[:count, 0].copy())

    def finish(self) -> tuple[Any, ...]:
        """Returns frames, rewards, terminated, truncated, info, and which episodes are new."""
        seeded = np.zeros(self._env.num_envs, bool)
        outcome = [np.zeros_like(seeded)] * 3
        if self._stepping:
            frames, *outcome, info = self._env.recv()
        if self._seeds:
            seeded[list(self._seeds)] = True
            seeds = np.array(list(self._seeds.values()))  # ALE reads IDLE as "no seed".
            options = {"reset_mask": seeded} if self._stepping else None
            frames, info = self._env.reset(seed=seeds, options=options)
            outcome = [values * ~seeded for values in outcome]
        first, self._last = seeded | self._last, outcome[1] | outcome[2]
        # ale-py counts no-ops in frames. Drawing again until they make whole steps leaves each
        # number of steps equally likely.
        while self._frames_per_noop > 1 and (again := first & self._is_mid_step(info)).any():
            frames, info = self._env.reset(options={"reset_mask": again})
        return frames[:, 0], *outcome, info, first

    def _is_mid_step(self, info: Mapping[str, Any]) -> Any:
        return info["episode_frame_number"] % self._frames_per_noop > 0


class _Separate:
    """Emulators that can stand still one by one, which those of one vector environment cannot.

    An evaluation's longest episode then runs at the speed of a single emulator.
    """

    def __init__(self, emulators: list[_Emulators]) -> None:
        self._emulators = emulators
        self._results: dict[int, tuple[Any, ...]] = {}  # Each emulator's newest.
        self._active: list[int] = []
        self._is_seeding = False

    def start(self, actions: NDArray[np.int32], seeds: Mapping[int, int]) -> None:
        rows = range(len(self._emulators))
        self._active = [row for row in rows if seeds.get(row) != IDLE or row not in self._results]
        self._is_seeding = any(row in seeds for row in self._active)
        for row in self._active:
            own_seeds = {0: seeds[row]} if row in seeds else {}
            self._emulators[row].start(actions[row : row + 1], own_seeds)

    def finish(self) -> tuple[Any, ...]:
        active = [self._emulators[row] for row in self._active]
        if self._is_seeding:  # Each seeded reset loads the ROM, and blocks until it has.
            with ThreadPoolExecutor() as pool:
                results = list(pool.map(_Emulators.finish, active))
        else:
            results = [emulator.finish() for emulator in active]
        self._results.update(zip(self._active, results, strict=True))
        *arrays, infos, firsts = zip(*self._results.values(), strict=True)
        info = {key: np.concatenate([one[key] for one in infos]) for key in infos[0]}
        return *map(np.concatenate, arrays), info, np.concatenate(firsts)


class _AtariStepper(Stepper):
    def __init__(
        self, games: _Emulators | _Separate, twin: _Emulators | None, settings: EnvSettings
    ) -> None:
        self.reseed_after = RESEED_AFTER_STEPS
        self._running: list[_Emulators | _Separate] = [games] if twin is None else [games, twin]
        self._life_loss_ends, self._log_info = settings.atari.life_loss_ends, settings.log_info
        self._lives: Any = 0
        self._screen: NDArray[np.uint8] | None = None

    def start(self, actions: NDArray[np.int32], seeds: Mapping[int, int]) -> None:
        for emulators in self._running:
            emulators.start(actions, seeds)

    def finish(self) -> TimeStep:
        frames, reward, terminated, truncated, info, first = self._running[0].finish()
        for twin in self._running[1:]:
            self._screen = twin.finish()[0][0]
        last = terminated | truncated
        if self._life_loss_ends:
            terminated = terminated | ((info["lives"] < self._lives) & ~first)
        self._lives = info["lives"]
        values = None
        if self._log_info:
            columns = [info.get(key, np.full(len(last), np.nan)) for key in self._log_info]
            values = np.stack(columns, axis=1).astype(np.float32)
        reward, discount = reward.astype(np.float32), (~terminated).astype(np.float32)
        return TimeStep({"observation": frames}, reward, discount, first, last, None, values)

    def render(self) -> NDArray[np.uint8]:
        if self._screen is None:
            raise UsageError("To draw Atari, open it with render=True and reset it.")
        return self._screen

    def close(self) -> None:
        self._running.clear()  # The emulators' threads end with their object.
