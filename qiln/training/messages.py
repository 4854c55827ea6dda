"""What a run says at its start and its end."""

import logging
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from qiln.configs.config import GivenData
from qiln.configs.values import as_text
from qiln.data.summary import describe
from qiln.drivers.base import Driver
from qiln.drivers.cpu_devices import are_cores
from qiln.drivers.memory import bytes_of
from qiln.envs.base import DeviceEnv
from qiln.processes.limits import describe_bytes
from qiln.runs.advice import advice_for, describe_findings
from qiln.runs.diagnosis import Finding, Symptom, diagnose
from qiln.runs.folder import RandomScore, RunFolder
from qiln.runs.scores import REWARD_PER_STEP_TAG, per_step
from qiln.training.job import Job
from qiln.training.result import Result, SeedResult

_logger = logging.getLogger(__name__)

_SWITCHES = ("double", "dueling", "noisy", "layer_norm", "spectral_norm", "value_rescaling")


def opening(job: Job, driver: Driver, run_dir: Path) -> str:
    """Summarizes the run that is about to train."""
    values, settings = job.resolved.values, job.settings
    parts = [
        f"{as_text(values['value_model'])} value model",
        f"{as_text(values['bootstrap'])} bootstrap",
    ]
    parts.append(
        f"{values['n_step']}-step returns" if "n_step" in values else f"{values['returns']} returns"
    )
    parts += [name.replace("_", " ") for name in _SWITCHES if values.get(name)]
    parts += [as_text(values["core"])] * (values["core"] != "none")
    parts += [as_text(values["exploration"])] * (not settings.agent.is_offline)
    rewards = _scales(values)
    if job.play and job.play.mean_return is not None:
        rewards += f"; a random policy's return is {job.play.mean_return:.4g}"
    elif job.play and job.spec.is_endless:
        rewards += f"; a random policy's reward a step is {job.play.rewards.mean():.4g}"

    where = "on the device" if isinstance(job.source, DeviceEnv) else "on the host"
    if job.spec.game:
        where += f", a {job.spec.game.replace('_', '-')} game in self-play"
    if job.play and job.play.steps_per_second:
        where += f", {job.play.steps_per_second:,.0f} steps/s each"
    if job.spec.is_endless:
        where += "; it never ends"
    if settings.env.restart_steps:
        where += f"; restarts after {settings.env.restart_steps:,} steps or more"
    used, found, shapes = driver.layout.mesh.size, jax.device_count(), driver.shapes.agent
    devices = f"{used} x {driver.layout.mesh.devices.flat[0].device_kind}"
    if used < found and settings.hardware.num_devices is None and not are_cores():
        devices += (
            f"; {found - used} stay idle, as {found} cannot share --num_envs and --batch_size"
        )
    parameters = sum(x.size for x in jax.tree.leaves(shapes.learner.online.params))
    size = describe_bytes(bytes_of(shapes.replay) // driver.layout.num_seeds)
    size += " for each seed" * (len(job.seeds) > 1)
    capacity = job.agent.replay.rows * job.agent.num_envs
    seeds = (
        f"seed {job.seeds[0]}"
        if len(job.seeds) == 1
        else f"seeds {job.seeds[0]} to {job.seeds[-1]}"
    )
    lines = {
        "Run": f"{run_dir}: {settings.run.total_steps:,} steps, {seeds}",
        "Env": f"{settings.env.num_envs} x {as_text(values['env'])}, {where}",
        "Agent": f"{values['agent']}: {', '.join(parts)}",
        "Rewards": rewards,
        "Network": f"{parameters // driver.layout.num_seeds:,} parameters",
        "Replay": f"{as_text(values['replay'])}, {capacity:,} steps, {size}",
        "Devices": devices,
    }
    if job.logs:
        lines |= _describe_data(job, driver, lines)
    return "\n".join(f"{name:8}{text}" for name, text in lines.items() if text)


def _describe_data(job: Job, driver: Driver, lines: Mapping[str, str]) -> dict[str, str]:
    """The lines that logged data adds or changes. An empty one is left out."""
    assert job.logs
    agent, values = job.settings.agent, job.resolved.values
    data = describe(job.logs, job.settings.data.held_out_share)
    size = describe_bytes(bytes_of(driver.shapes.agent.logged))
    if not agent.is_offline:
        share = f"{agent.logged_items} of a batch's {agent.batch_size} items are logged"
        return data | {"Replay": f"{lines['Replay']}; {share}, from {size}"}
    return data | {
        "Run": f"{lines['Run']}; each step is one update",
        "Env": f"{as_text(values['env'])}, only to evaluate" if job.source else "",
        "Agent": lines["Agent"] if agent.td_loss else f"{values['agent']}: no TD loss",
        "Replay": f"{as_text(values['replay'])}, over the data, {size}",
    }


def _scales(values: Mapping[str, Any]) -> str:
    scale = values["reward_scale"]
    text = "scaled to follow the data" if scale is None else f"scaled by {scale:g}"
    text += ", clipped" if values["clip_rewards"] else ""
    if "v_min" not in values:
        return text
    if values["v_min"] is None or values["v_max"] is None:
        return f"{text}; the support widens as needed"
    return f"{text}; support {values['v_min']:g} to {values['v_max']:g}"


def closing(job: Job, result: Result) -> str:
    """Gives the scores, and the commands that a user may want next."""
    episodes, lines = job.settings.evaluation.eval_episodes, []
    run_dir, first_run = result.run_dir, result.seeds[0].run_dir
    for one in result.seeds:
        if one.score is None:
            continue
        whose = f" of seed {one.seed}" if len(job.seeds) > 1 else ""
        name = "reward a step" if one.score_metric == REWARD_PER_STEP_TAG else "return"
        if job.opponent:
            lines.append(_against_opponent(one, whose, job.resolved.texts["eval_opponent"]))
        elif episodes and not result.stopped:
            lines.append(f"Final {name}{whose}: {one.score:.5g}, the mean of {episodes} episodes")
        else:
            lines.append(f"{name.capitalize()}{whose} at step {one.score_step:,}: {one.score:.5g}")
    lines.append(f"View the curves: {_command('tensorboard', f'--logdir={run_dir}')}")
    evaluate, data = ("qiln", "eval", f"--run_dir={first_run}"), job.settings.data.data
    if job.source:
        lines.append(f"Play the policy: {_command(*evaluate)}")
    elif job.logs and job.logs.reward is not None and data != GivenData.TEXT:
        lines.append(f"Estimate return: {_command(*evaluate, f'--data={data}')}")
    if len(job.seeds) > 1 and job.source:
        lines.append(f"Make a figure:   {_command('qiln', 'report', str(run_dir), '--out=report')}")
    return "\n".join(lines)


def _against_opponent(one: SeedResult, whose: str, opponent: str) -> str:
    line = next(line for line in reversed(one.metrics) if "eval/score" in line)
    tally = ", ".join(f"{line[f'eval/{name}']:.0f} {name}" for name in ("wins", "draws", "losses"))
    where = f"against {opponent} at step {line['step']:,}"
    return f"Score{whose} {where}: {line['eval/score']:.3f}, from {tally}"


def warn_of_poor_learning(job: Job, folder: RunFolder, result: Result) -> None:
    """Gives one warning for all the seeds that ended badly, with the flags to try."""
    settings, folders = job.settings, job.folders_in(folder)
    found: dict[Symptom, dict[int, Finding]] = {}
    for one in result.seeds:
        if result.stopped or (one.score_step or 0) < job.last_step:
            continue
        best_step, random = (
            folders[one.seed].read_best_step(),
            folders[one.seed].read_random_score(),
        )
        episodes, is_same_task = settings.evaluation.eval_episodes, not settings.env.eval_env_kwargs
        is_same_task &= settings.evaluation.eval_opponent == "random"
        log, random = _comparable(job, result, one.metrics, random)
        for finding in diagnose(log, episodes, best_step, random, is_same_task):
            found.setdefault(finding.symptom, {})[one.seed] = finding
    if found:
        lines = [describe_findings(found[x], len(job.seeds)) for x in Symptom if x in found]
        lines += ["Those are rewards a step."] * (result.score_metric == REWARD_PER_STEP_TAG)
        _logger.warning("%s", "\n".join([*lines, *advice_for(found.keys(), job.resolved.values)]))


def _comparable(
    job: Job, result: Result, log: list[dict[str, Any]], random: RandomScore | None
) -> tuple[list[dict[str, Any]], RandomScore | None]:
    """A seed's log and random play, without the returns that do not compare with its score."""
    is_per_step = result.score_metric == REWARD_PER_STEP_TAG
    if is_per_step or job.settings.env.restart_steps:  # Restarts cut training's episodes short.
        log = [{tag: x for tag, x in line.items() if tag != "train/return"} for line in log]
    if not is_per_step:
        return log, random
    return per_step(log), random and random._replace(mean=random.mean / random.length)


def _command(program: str, *arguments: str) -> str:
    """Returns a command to paste, which works even if this Python environment is not active."""
    beside_python = shutil.which(program, path=Path(sys.executable).parent)
    if beside_python and beside_python != shutil.which(program):
        path = Path(beside_python)
        program = str(
            path.relative_to(Path.cwd()) if path.parent.parent.parent == Path.cwd() else path
        )
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([program, *arguments])
