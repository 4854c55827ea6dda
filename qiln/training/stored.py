"""A run's folder: its settings, its spec and its checkpoints."""

import dataclasses
import functools
import importlib.metadata
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from qiln import __version__
from qiln.agents.perception import Perception
from qiln.agents.q_function import QFunction, Variables
from qiln.configs.config import entries_of
from qiln.configs.flagfile import format_flag, read_flagfile
from qiln.configs.resolve import Change, Resolved, resolve_stored
from qiln.configs.schema import Entry
from qiln.configs.values import parse_value
from qiln.errors import UsageError
from qiln.files import atomic_output, user_path
from qiln.training.logs import METRICS_NAME, read_metrics
from qiln.training.store import Checkpoint, CheckpointStore, DamagedCheckpoint, checkpoint_exists
from qiln.training.trees import unflatten
from qiln.types import Spec

CONFIG_NAME, SPEC_NAME = "config.flags", "spec.json"
POLICY = "policy"  # The item of a checkpoint that holds the online network.
ACTING_PARTS = ("torso", "value_model", "bootstrap")  # Those that a loaded policy needs.

_logger = logging.getLogger(__name__)
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "gymnasium", "numpy")
_VERSIONS, _CHANGE = "# Versions: ", "# Changed at step "


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def at(cls, path: str | Path) -> "RunFolder":
        return cls(user_path(path))

    @property
    def holds_run(self) -> bool:
        # Unlike pathlib, this does not raise for a name that is too long or a closed folder.
        return all(map(os.path.isfile, (self.path / CONFIG_NAME, self.path / SPEC_NAME)))

    @property
    def best(self) -> Path:
        return self.path / "best"

    @functools.cached_property
    def store(self) -> CheckpointStore:
        return CheckpointStore(self.path / "checkpoints", jax.process_index(), jax.process_count())

    def of_seed(self, seed: int) -> "RunFolder":
        return RunFolder(self.path / f"seed_{seed}")

    def read_flags(self) -> dict[str, Any]:
        if not self.holds_run:
            raise UsageError(f"{self.path} holds no run: it lacks {CONFIG_NAME} or {SPEC_NAME}.")
        entries = entries_of(read_flagfile(str(self.path / CONFIG_NAME)))
        return {name: entry.value for name, entry in entries.items()}

    def read_metrics(self) -> list[dict[str, Any]]:
        path = self.path / METRICS_NAME
        return read_metrics(path) if path.exists() else []

    def read_spec(self) -> Spec:
        try:
            return Spec.from_json((self.path / SPEC_NAME).read_text(encoding="utf-8"))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"Cannot read {self.path / SPEC_NAME}: {error!r}") from error

    def refuse_to_overwrite(self) -> None:
        """For a new run: the folder may exist, but must hold nothing that a run writes."""
        names = [CONFIG_NAME, METRICS_NAME, "checkpoints", "best", "seed_*", "events.out.*"]
        try:
            found = [path for name in names for path in self.path.glob(name)]
        except OSError as error:
            raise UsageError(f"Cannot use {self.path}: {error.strerror}.") from error
        try:
            self.read_spec()  # Alone, it is from a run that was killed as it began.
        except UsageError:
            found += self.path.glob(SPEC_NAME)
        if found:
            raise UsageError(
                f"{self.path} holds {found[0].name}, but no run that qiln can continue. "
                "Choose another --run_dir."
            )

    def write_settings(self, resolved: Resolved, spec: Spec, step: int) -> None:
        """Writes `config.flags`, with a comment for each change ever made while continuing."""
        before, history = self.read_flags() if self.holds_run else {}, self._comments(_CHANGE)
        history += [
            f"{step}: {Change(name, before[name], text, resolved.flags[name].declaration.effect)}"
            for name, text in resolved.texts.items()
            if before.get(name, text) != text
        ]
        # A finished run keeps the versions that trained it.
        trained_with = self._comments(_VERSIONS) * (step >= resolved.settings.run.total_steps)
        lines = [
            _VERSIONS + (trained_with[0] if trained_with else _versions()),
            *(_CHANGE + " ".join(change.splitlines()) for change in history),
            *(format_flag(name, text) for name, text in resolved.texts.items()),
        ]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            for name, text in ((SPEC_NAME, spec.to_json()), (CONFIG_NAME, "\n".join(lines))):
                with atomic_output(self.path / name) as temporary:
                    temporary.write_text(text + "\n", encoding="utf-8")
        except OSError as error:
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}.") from error

    def warn_of_other_versions(self) -> None:
        before = {name for line in self._comments(_VERSIONS) for name in line.split(", ")}
        if changed := before - set(_versions().split(", ")):
            _logger.warning(
                "This run was last trained with %s. It continues with %s, so it may differ from "
                "a run that never stopped.",
                *(", ".join(sorted(changed)), _versions()),
            )

    def newest_sound(self, items: list[str] | None = None) -> Checkpoint | None:
        """The newest checkpoint whose `items` (by default all) are whole, if any exists."""
        steps = self.store.steps()
        for step in reversed(steps):
            try:
                checkpoint = self.store.open(step)
                checkpoint.verify(items)
            except DamagedCheckpoint as damage:
                _logger.warning("%s%s", damage, " Trying the one before." * (step != steps[0]))
            else:
                return checkpoint
        if steps:
            raise UsageError(
                f"Every checkpoint in {self.store.folder} is damaged. Restore one from a backup, "
                "or choose another --run_dir to start again."
            )
        return None

    def find_checkpoint(self, which: str | int) -> Checkpoint:
        """Opens `latest`, `best` or a step, for its policy."""
        if seeds := sorted(x for x in self.path.glob("seed_*") if RunFolder(x).holds_run):
            raise UsageError(f"{self.path} holds {len(seeds)} seeds. Name one, such as {seeds[0]}.")
        if which == "latest":
            if checkpoint := self.newest_sound([POLICY]):
                return checkpoint
            raise UsageError(f"{self.path} has no checkpoint yet.")
        if which == "best":
            if checkpoint_exists(self.best):
                return Checkpoint(self.best)
            raise UsageError(f"{self.path} has no best policy, as it has not been evaluated yet.")
        try:
            step = parse_value(str(which), int)
        except ValueError:
            raise UsageError(f"--checkpoint is latest, best or a step, not {which!r}.") from None
        return self.store.open(step)

    def _comments(self, prefix: str) -> list[str]:
        path = self.path / CONFIG_NAME
        lines = path.read_text(encoding="utf-8-sig").splitlines() if path.is_file() else []
        return [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]


@dataclasses.dataclass(frozen=True)
class StoredPolicy:
    """All that acting needs from a run's folder."""

    resolved: Resolved
    q: QFunction
    variables: Variables
    step: int

    @classmethod
    def load(
        cls,
        run_dir: str | Path,
        which: str | int = "latest",
        objects: Mapping[str, Any] | None = None,
    ) -> "StoredPolicy":
        folder = RunFolder.at(run_dir)
        # The optimizer and the extra loss play no part in acting, so their code need not be here.
        unused = {"optimizer": "sgd", "extra_loss": "none"}
        given = {name: Entry(x) for name, x in (objects or {}).items() if name not in unused}
        resolved, _ = resolve_stored(given, folder.read_flags() | unused)
        resolved.require_objects(*ACTING_PARTS)
        q = QFunction(resolved.settings.agent, folder.read_spec())
        like = jax.eval_shape(Perception(q).init, jax.random.key(0))
        try:
            checkpoint = folder.find_checkpoint(which)
            variables = unflatten(checkpoint.read(POLICY), like, checkpoint.path)
        except DamagedCheckpoint as damage:
            raise UsageError(f"{damage} Choose another --checkpoint.") from damage
        return cls(resolved, q, variables, checkpoint.record["step"])


@functools.cache
def _versions() -> str:
    libraries = (f"{name} {importlib.metadata.version(name)}" for name in _LIBRARIES)
    return ", ".join([f"qiln {__version__}", *libraries])
