"""Log lines: what the tallies, the schedules, the clock and an evaluation have to say."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from qiln.agents.agent import Scope
from qiln.agents.optimizers import Optimizer
from qiln.agents.q_function import Variables
from qiln.configs.settings import Settings
from qiln.training.driver import Driver, RunState
from qiln.training.evaluation import Evaluator
from qiln.training.filming import film_clip
from qiln.training.logs import EVALUATION_TAG, SUMS_TAG
from qiln.training.position import Position
from qiln.training.recorder import Recorder
from qiln.training.tally import Tally

Callback = Callable[[dict[str, float]], bool | None]


class Reporter:
    """Writes a line for each seed that still trains, or what its line at this step lacks."""

    def __init__(
        self,
        settings: Settings,
        driver: Driver,
        evaluator: Evaluator,
        callback: Callback | None,
        position: Position,
    ) -> None:
        self._settings, self._driver, self._evaluator = settings, driver, evaluator
        self._callback = callback
        self._since = time.perf_counter(), position.step

    def report(
        self,
        recorders: list[Recorder],
        state: RunState,
        position: Position,
        tallies: list[Tally] | None,
        evaluate: bool,
    ) -> bool:
        """Logs `tallies` if given, and an evaluation if asked. Returns whether to stop."""
        layout, step, stop = self._driver.layout, position.step, False
        common = self._common(state, position) if tallies else {}
        variables = layout.fetch(state.agent.learner.online, Scope.SHARED) if evaluate else []
        for index, recorder in enumerate(recorders):
            tally = tallies[index] if tallies and not recorder.has_logged(SUMS_TAG, step) else None
            needs_score = evaluate and not recorder.has_logged(EVALUATION_TAG, step)
            if recorder.failure or not (tally or needs_score):
                continue
            scalars, histograms = self._summarize(tally) if tally else ({}, {})
            if needs_score:
                scalars |= self._evaluate(recorder, variables[index], step)
            scalars |= common | {"time/elapsed_seconds": position.seconds}
            recorder.write(step, scalars, histograms)
            if self._callback:
                stop |= bool(self._callback({"step": step, "seed": recorder.seed, **scalars}))
        return stop

    def _summarize(self, tally: Tally) -> tuple[dict[str, float], dict[str, Any]]:
        scalars, histograms = tally.learning.summarize()
        acting = tally.acting.summarize(self._driver.agent.q.spec, self._settings.env.log_info)
        return acting | scalars, histograms

    def _common(self, state: RunState, position: Position) -> dict[str, float]:
        agent, step, seconds = self._settings.agent, np.float64(position.step), self._driver.seconds
        scalars = {f"actor/{name}": x for name, x in agent.exploration.schedules(step).items()}
        if isinstance(agent.optimizer, Optimizer):
            scalars["learner/learning_rate"] = agent.optimizer.rate(step)
        scalars[SUMS_TAG] = position.updates
        scalars["replay/size"] = int(state.agent.replay.size) * self._settings.env.num_envs

        now, (then, step_then) = time.perf_counter(), self._since
        if position.step > step_then:
            scalars["time/steps_per_second"] = (position.step - step_then) / (now - then)
        scalars |= {f"time/{activity}_seconds": x for activity, x in seconds.items()}
        self._since = now, position.step
        seconds.update(dict.fromkeys(seconds, 0.0))
        return scalars

    def _evaluate(self, recorder: Recorder, variables: Variables, step: int) -> dict[str, float]:
        started = time.perf_counter()
        scalars = self._evaluator.play(variables, recorder.seed).summarize()
        recorder.keep_if_best(step, scalars["eval/return"], variables)
        if self._settings.evaluation.eval_video and recorder.log:
            clip = film_clip(self._evaluator, variables, recorder.seed)
            recorder.log.write_gif("eval/video", *clip, step)
        self._driver.seconds["evaluating"] += time.perf_counter() - started
        return scalars
