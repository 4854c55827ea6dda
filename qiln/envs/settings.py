"""The settings that choose an environment and say how to run it."""

import dataclasses
from typing import Any, Literal

from qiln.settings import FRACTION, NOT_NEGATIVE, POSITIVE, Effect, Needs, between, group, setting

DEVICE_PREFIXES = ("jax/", "minatar/", "gymnax/")


def is_atari(env: object) -> bool:
    return isinstance(env, str) and env.startswith("ALE/")


@dataclasses.dataclass(frozen=True)
class AtariSettings:
    """The protocol of Atari games. The defaults are Dopamine's."""

    sticky_actions: float = setting(0.25, "Chance that a frame repeats the last action.", FRACTION)
    noop_max: int = setting(0, "Most no-op frames that start an episode.", NOT_NEGATIVE)
    eval_noop_max: int | None = setting(
        None, "The same in evaluation; auto is --noop_max.", NOT_NEGATIVE, effect=Effect.ADJUSTABLE
    )
    life_loss_ends: bool = setting(False, "The learner takes a lost life for an ending.")
    full_action_set: bool = setting(False, "Offer all 18 actions, not only the game's own.")


@dataclasses.dataclass(frozen=True)
class EnvSettings:
    """Which environment to train on."""

    env: object = setting(
        "", "A Gymnasium id, module:id, module:factory, ALE/ID, jax/ID, minatar/GAME or gymnax/ID."
    )
    env_kwargs: dict[str, Any] = setting({}, "Its keyword arguments, as JSON or @file.json.")
    eval_env_kwargs: dict[str, Any] = setting(
        {}, "Keyword arguments that differ in evaluation.", effect=Effect.ADJUSTABLE
    )
    num_envs: int = setting(8, "Environments that step together.", between(1, 65_536))
    num_workers: int = setting(
        0,
        "Processes that step host environments; 0 steps them in this one. For Atari, threads; "
        "0 is one a core.",
        between(0, 1_024),
        effect=Effect.INCIDENTAL,
    )
    env_timeout_seconds: float = setting(
        600.0, "How long a host environment may take to answer.", POSITIVE, effect=Effect.INCIDENTAL
    )
    channels: Literal["first", "last"] | None = setting(
        None, "Where pictures have their channels; auto tells from the shape."
    )
    log_info: tuple[str, ...] = setting(
        (), "Keys of `info` whose means are logged under info/.", effect=Effect.INCIDENTAL
    )
    atari: AtariSettings = group(AtariSettings, needs=Needs("env", is_atari))
