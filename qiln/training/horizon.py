"""Decides for a new run whether its task ever ends, and so what `--restart_steps=auto` becomes."""

import dataclasses

import numpy as np

from qiln.configs.resolve import Resolved
from qiln.drivers import cluster
from qiln.drivers.compilation import compiler_options
from qiln.envs.base import DeviceEnv, HostSource
from qiln.envs.checker import RandomPlay
from qiln.envs.endings import may_be_endless, random_episode_steps
from qiln.envs.restarts import AUTO_RESTART_STEPS
from qiln.errors import RunError, UsageError
from qiln.types import Spec


def with_horizon(
    play: RandomPlay, source: DeviceEnv | HostSource, resolved: Resolved
) -> RandomPlay:
    """Plays on if the checker has seen no episode end, and notes in the spec what came of it."""
    settings, steps = resolved.settings, 0
    if not may_be_endless(source):
        return play
    if not play.episode_length:
        # Training would meet any limit up to one environment's share of the run.
        share = -(-settings.run.total_steps // settings.env.num_envs)
        options = compiler_options(settings.hardware.deterministic, runs_once=True)
        try:
            steps = random_episode_steps(
                source, 0 if settings.env.restart_steps else share, options
            )
        except RunError as error:
            raise UsageError(f"In a random play before training: {error}") from error
    # Hosts differ in speed, and so in how far they have played.
    has_ended, steps = cluster.largest(bool(play.episode_length or steps), steps)
    if has_ended:
        return play._replace(spec=dataclasses.replace(play.spec, long_episode_steps=steps))
    return play._replace(
        spec=dataclasses.replace(play.spec, is_endless=True),
        returns=np.array([play.rewards.sum(dtype=float)]),  # The whole play counts as one episode.
        episode_length=len(play.rewards),
    )


def with_restart_steps(resolved: Resolved, spec: Spec) -> Resolved:
    """Replaces `auto`."""
    if resolved.settings.env.restart_steps is not None:
        return resolved
    restarts = spec.is_endless and not resolved.settings.agent.is_offline
    return resolved.replace(restart_steps=AUTO_RESTART_STEPS if restarts else 0)
