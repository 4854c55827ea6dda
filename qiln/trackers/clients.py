"""One tracked run in each service. Only the follower's process imports their libraries."""

import abc
import contextlib
import hashlib
import html.entities
import io
import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from qiln.runs.metrics_log import VIDEO_TAG

_PROJECT = "qiln"
_LONGEST_PARAMETER = 6_000  # MLflow's limit, in characters.
_LONGEST_KEY = 240  # MLflow's limit for a metric's name is 250, and a digest may follow.


class RunGone(Exception):
    """The service no longer has the tracked run, and may never accept its key again."""


class Identity(NamedTuple):
    """What a tracked run is known by."""

    key: str  # The same in each command that continues the run.
    name: str
    group: str  # The same for all seeds of a run.
    settings: dict[str, Any]
    is_used: bool  # Whether the service may have seen this key before.


class TrackedRun(abc.ABC):
    """Opens the tracked run with an identity's key, or creates it.

    Attributes:
        is_new: Whether the service is known to hold nothing of the run yet.
        place: Where a person finds it.
    """

    is_new: bool
    place: str

    @abc.abstractmethod
    def __init__(self, identity: Identity) -> None: ...

    @abc.abstractmethod
    def send(self, step: int, scalars: dict[str, float], gif: bytes | None) -> None: ...

    @abc.abstractmethod
    def close(self, is_finished: bool) -> None: ...


class WandbRun(TrackedRun):
    def __init__(self, identity: Identity) -> None:
        import wandb

        settings = wandb.setup().settings
        must_exist = identity.is_used and settings.mode not in ("offline", "dryrun")
        try:
            self._run = run = wandb.init(
                project=None if settings.project else _PROJECT,
                id=identity.key,
                name=os.environ.get("WANDB_NAME", identity.name),
                group=os.environ.get("WANDB_RUN_GROUP", identity.group),
                # With "allow", the id of a deleted run is refused and retried until the timeout.
                resume="must" if must_exist else "allow",
                reinit="create_new",
                # The output and the script of this process are not those of the training.
                settings=wandb.Settings(console="off", save_code=False),
            )
        except wandb.errors.UsageError as error:
            if must_exist and "has not been initialized" in str(error):
                raise RunGone from error
            raise
        run.config.update(identity.settings, allow_val_change=True)  # type: ignore[no-untyped-call, unused-ignore]
        # W&B's own step must always rise, but a continued run may add an evaluation to a step.
        run.define_metric("*", step_metric="step")
        self.is_new = not (run.offline or run.resumed)
        self.place = str(Path(run.dir).parent) if run.offline else str(run.url)

    def send(self, step: int, scalars: dict[str, float], gif: bytes | None) -> None:
        import wandb

        video = {VIDEO_TAG: wandb.Video(io.BytesIO(gif), format="gif")} if gif else {}
        self._run.log({"step": step, **scalars, **video})

    def close(self, is_finished: bool) -> None:
        self._run.finish(exit_code=0 if is_finished else 1)


class MlflowRun(TrackedRun):
    def __init__(self, identity: Identity) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        with _mlflow_database_lock():
            self._client = client = MlflowClient()
            experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._experiment_by_name()
        found = client.search_runs([experiment], f"tags.qiln_key = '{identity.key}'", max_results=1)
        tags = {"qiln_key": identity.key, "group": identity.group}
        run = found[0] if found else client.create_run(experiment, None, tags, identity.name)
        self._id, self.is_new = run.info.run_id, not run.data.metrics
        self.place = f"the run {self._id} in the experiment {experiment}"
        client.update_run(self._id, "RUNNING")

        texts = {name: str(x)[:_LONGEST_PARAMETER] for name, x in identity.settings.items()}
        first = run.data.params
        new = [Param(name, text) for name, text in texts.items() if name not in first]  # type: ignore[no-untyped-call, unused-ignore]
        client.log_batch(self._id, params=new)
        for name, text in texts.items():
            # MLflow lets no parameter change, so a tag holds the value that is now in force.
            if first.get(name, text) != text or f"changed.{name}" in run.data.tags:
                client.set_tag(self._id, f"changed.{name}", text)

    def send(self, step: int, scalars: dict[str, float], gif: bytes | None) -> None:
        from mlflow.entities import Metric

        if gif:
            with tempfile.TemporaryDirectory() as folder:
                file = Path(folder, f"{step:012d}.gif")
                file.write_bytes(gif)
                self._client.log_artifact(self._id, str(file), VIDEO_TAG)
        now = int(1_000 * time.time())
        metrics = [Metric(mlflow_key(tag), x, now, step) for tag, x in scalars.items()]
        self._client.log_batch(self._id, metrics=metrics)

    def close(self, is_finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if is_finished else "KILLED")

    def _experiment_by_name(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        experiment = self._client.get_experiment_by_name(name)
        return str(experiment.experiment_id if experiment else self._client.create_experiment(name))


def mlflow_key(tag: str) -> str:
    """A name that MLflow accepts, and that no other tag gets.

    The names of actions and the keys of `--log_info` can be any text, and MLflow wants a plain
    path. A name that has to change gets a digest of the original.
    """

    def spell(character: re.Match[str]) -> str:
        name = html.entities.codepoint2name.get(ord(character[0]))
        return f"_{name}_" if name else "_"

    parts = re.sub(r"[^/\w.\- ]", spell, tag)[:_LONGEST_KEY].split("/")
    key = "/".join(part.rstrip(". ") or "_" for part in parts)
    digest = hashlib.sha256(tag.encode(errors="backslashreplace")).hexdigest()[:8]
    return key if key == tag else f"{key}-{digest}"


def _mlflow_database_lock() -> contextlib.AbstractContextManager[object]:
    """Clients that open a new SQLite file at once each create its tables, which ruins it."""
    import mlflow
    import sqlalchemy

    uri = mlflow.get_tracking_uri()
    database = sqlalchemy.make_url(uri).database if uri.startswith("sqlite") else None
    return filelock.FileLock(f"{database}.lock") if database else contextlib.nullcontext()


CLIENTS: dict[str, type[TrackedRun]] = {"wandb": WandbRun, "mlflow": MlflowRun}
