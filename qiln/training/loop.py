"""The outer loop. Between chunks of rounds it looks for faults, saves, evaluates and logs.

A step is saved before it is logged, and a continued run logs it if the line is missing. So a kill
at any moment, or a failed evaluation, loses no training and repeats no line.
"""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator

import jax
import numpy as np

from qiln.configs.settings import Settings
from qiln.errors import RunError, Stopped
from qiln.training import hosts
from qiln.training.driver import SPLIT, Driver, RunState
from qiln.training.logs import SUMS_TAG
from qiln.training.position import Position
from qiln.training.progress import Progress
from qiln.training.recorder import Recorder
from qiln.training.reporting import Reporter
from qiln.training.signals import StopSignals
from qiln.training.snapshots import Snapshots
from qiln.training.tally import Tally, non_finite
from qiln.training.trees import is_finite

_logger = logging.getLogger(__name__)

_CHUNK_SECONDS = 0.5  # How long a signal may wait, and how often the progress bar moves.
_PROFILE_SECONDS = 0.1
_LONGEST_CHUNK = 2**24  # In rounds and in updates, which the device counts in int32.


class Loop:
    """Trains the seeds of one driver from `position` to `total_steps`."""

    def __init__(
        self,
        settings: Settings,
        driver: Driver,
        snapshots: Snapshots,
        reporter: Reporter,
        recorders: list[Recorder],
        signals: StopSignals,
        state: RunState,
        position: Position,
    ) -> None:
        self._settings, self._driver, self._snapshots = settings, driver, snapshots
        self._reporter, self._recorders, self._signals = reporter, recorders, signals
        self._state, self._position = state, position
        self._last_round = position.rounds_in(settings.run.total_steps)
        self._tallies = self._fetch_tallies()
        self._saved_step, self._saved_time = position.step, time.monotonic()
        self._chunk_rounds, self._wants_profile = 1, settings.run.profile
        self._has_acted = self._has_learned = False  # In this process, so it has compiled that.

    def run(self) -> None:
        """Returns at the last step, when the callback asks to, or when every seed has failed."""
        position, quiet = self._position, self._settings.run.quiet or not hosts.is_leader()
        progress = Progress(self._last_round * position.num_envs, position.step, quiet)
        with contextlib.closing(progress):
            stop = position.step > 0 and self._report()
            while not (stop or self._is_finished):
                self._advance(progress)
                if not self._training:
                    return
                # All hosts must take the same turns, whatever their own clocks and signals say.
                signal, save, self._chunk_rounds = hosts.largest(
                    self._signals.received or 0, self._is_save_due, self._chunk_rounds
                )
                if signal or save:
                    self._save()
                if signal:
                    raise Stopped(signal)
                stop = self._report()
            self._save()
        if self._wants_profile:
            _logger.warning(
                "--profile wrote no trace, as the run ended before learning was steady."
            )

    @property
    def _is_finished(self) -> bool:
        return self._position.rounds >= self._last_round

    @property
    def _is_save_due(self) -> bool:
        settings, minutes = self._settings.checkpoints, (time.monotonic() - self._saved_time) / 60
        is_overdue = 0 < settings.checkpoint_minutes <= minutes
        return self._is_finished or is_overdue or self._position.is_at(settings.checkpoint_every)

    @property
    def _training(self) -> list[Recorder]:
        return [recorder for recorder in self._recorders if not recorder.failure]

    def _advance(self, progress: Progress) -> None:
        """Runs a chunk, and looks at what it brought."""
        position, rounds, started = self._position, self._next_chunk(), time.perf_counter()
        with self._profile_if_due():
            self._state, pace, updates = self._driver.advance(self._state, position.pace, rounds)
        budget = _PROFILE_SECONDS if self._wants_profile else _CHUNK_SECONDS
        fitting = int(rounds * budget / (time.perf_counter() - started))
        self._chunk_rounds = min(max(fitting, 1), 16 * self._chunk_rounds, _LONGEST_CHUNK)
        if position.pace.warmup and not pace.warmup:
            self._chunk_rounds = 1  # Rounds cost far more once they hold updates.
        position.rounds, position.pace = position.rounds + rounds, pace
        position.updates += updates

        before, self._tallies = self._tallies, self._fetch_tallies()
        for recorder, tally in zip(self._recorders, self._tallies, strict=True):
            recorder.folder.store.raise_if_failed()
            if fault := tally.fault(position.rounds):
                round_, cause = fault
                round_ -= "environment" in cause  # Its step is tallied in the round after.
                self._fail(recorder, round_ * position.num_envs, cause)
        if not self._has_acted or (updates and not self._has_learned):
            progress.restart_clock(position.step)
        self._has_acted, self._has_learned = True, self._has_learned or updates > 0
        progress.update(position.step, self._mean_return_since(before))

    def _next_chunk(self) -> int:
        position, settings = self._position, self._settings
        periods = (
            settings.run.log_every,
            settings.evaluation.eval_every,
            settings.checkpoints.checkpoint_every,
        )
        return min(
            self._chunk_rounds,
            self._last_round - position.rounds,
            position.pace.warmup or self._chunk_rounds,
            max(1, int(_LONGEST_CHUNK / self._driver.agent.plan.updates_per_round)),
            *(position.rounds_until(period) for period in periods if period),
        )

    def _fetch_tallies(self) -> list[Tally]:
        tallies: list[Tally] = hosts.gather(self._driver.layout.fetch(self._state.tally, SPLIT))
        return tallies

    def _mean_return_since(self, before: list[Tally]) -> float | None:
        sums = np.zeros(2)
        for recorder, old, new in zip(self._recorders, before, self._tallies, strict=True):
            if not recorder.failure:
                sums += np.subtract(new.acting.returns, old.acting.returns)
        episodes, returns = sums.tolist()
        return float(returns / episodes) if episodes else None

    def _fail(self, recorder: Recorder, step: int, cause: str) -> None:
        if recorder.failure:
            return
        is_theirs = "environment" in cause
        recorder.failure = (
            f"At step {step:,} of seed {recorder.seed}, {cause} was not finite. "
            "No checkpoint holds that state. "
            + ("Fix the environment." if is_theirs else "Lower --learning_rate and run again.")
        )
        if self._training:
            _logger.warning("%s The other seeds go on.", recorder.failure)

    def _save(self) -> None:
        position, started = self._position, time.perf_counter()
        if self._saved_step == position.step:
            return
        ring = self._state.agent.replay.ring if self._settings.checkpoints.save_replay else None
        fetched = self._snapshots.fetch(self._state)
        for recorder, state in zip(self._recorders, fetched, strict=True):
            # A seed is never more than one checkpoint ahead of another, nor a host of a host.
            recorder.folder.store.wait()
            if cause := _newest_fault(state):
                self._fail(recorder, position.step, cause)
        record = position.to_record() | {"saved_with": [one.seed for one in self._training]}
        for index, recorder in enumerate(self._recorders):
            if not recorder.failure:
                recorder.save(record, self._snapshots.items(fetched[index], ring, index))
        self._saved_step, self._saved_time = position.step, time.monotonic()
        self._driver.seconds["saving"] += time.perf_counter() - started

    def _wait_for_saves(self) -> None:
        for recorder in self._recorders:
            recorder.folder.store.wait()
        hosts.barrier()

    def _report(self) -> bool:
        """Logs and evaluates if that is due. Returns whether the callback asks to stop."""
        position, evaluation = self._position, self._settings.evaluation
        log = self._is_finished or position.is_at(self._settings.run.log_every)
        evaluate = self._is_finished or position.is_at(evaluation.eval_every)
        evaluate &= evaluation.eval_episodes > 0
        # A line from before a resume has used the sums up too.
        are_sums_used = log or any(x.has_logged(SUMS_TAG, position.step) for x in self._recorders)
        if self._is_finished:
            self._wait_for_saves()  # The last line marks a seed as done, and it never goes back.
            self._driver.close()  # Some simulators allow one instance, and evaluation needs it.
        stop = False
        if hosts.is_leader() and (log or evaluate):
            with self._saving_on_failure():
                stop = self._reporter.report(
                    self._recorders, self._state, position, self._tallies if log else None, evaluate
                )
        all_stop, all_clear = hosts.largest(stop, are_sums_used)
        if all_clear:
            layout = self._driver.layout
            cleared = [tally.cleared() for tally in layout.fetch(self._state.tally, SPLIT)]
            self._state = self._state._replace(tally=layout.place(cleared, SPLIT))
            self._tallies = [tally.cleared() for tally in self._tallies]
        return bool(all_stop)

    @contextlib.contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """The training is sound if an evaluation or a callback fails, or a signal cuts it short."""
        try:
            yield
        except Stopped:
            self._save()
            raise
        except Exception:
            if jax.process_count() == 1:  # Else the others would not join in.
                with contextlib.suppress(RunError):
                    self._save()
            raise

    @contextlib.contextmanager
    def _profile_if_due(self) -> Iterator[None]:
        """Traces one chunk, once learning is under way and compiled."""
        if not (self._wants_profile and self._has_learned and self._chunk_rounds > 1):
            yield
            return
        self._wants_profile, folder = False, self._recorders[0].folder.path
        with jax.profiler.trace(folder, create_perfetto_trace=True):
            yield
        print(f"Wrote a trace under {folder / 'plugins' / 'profile'}.", file=sys.stderr)


def _newest_fault(state: RunState) -> str | None:
    """Looks at what is newer than the tally: the pending step and the newest weights."""
    reward, observation = non_finite(state.world.timestep, np)
    causes = "the environment's reward", "the environment's observation", "a weight"
    found = hosts.largest(
        reward.any(), observation.any(), not is_finite(state.agent.learner.online)
    )
    return next((cause for cause, is_found in zip(causes, found, strict=True) if is_found), None)
