"""What becomes of a run whose user has edited its environment or its parts."""

import logging
from collections.abc import Iterable, Mapping

from qiln.configs.resolve import Change, Resolved
from qiln.configs.values import without_digest
from qiln.errors import UsageError
from qiln.runs.folder import RunFolder

_logger = logging.getLogger(__name__)

_SCORING_FLAGS = ("env", "eval_opponent")


def refuse_outdated_scores(
    resolved: Resolved, folders: Iterable[RunFolder], last_step: int
) -> None:
    """Refuses to answer with the score of a seed that finished before its code was edited."""
    digests = resolved.code_digests
    for folder in folders if digests and not resolved.settings.run.ignore_edits else ():
        if not (edited := folder.config.edited_flags(digests)):
            continue
        # A seed that crashed in its last evaluation has logged no score, and may go on.
        if any(line["step"] >= last_step for line in folder.read_metrics(skip_broken_end=True)):
            raise UsageError(
                f"{_describe(edited, resolved)} has changed since the run in {folder.path} "
                "finished, so its score is that of the old version. Choose another --run_dir to "
                "train the new one, or raise --total_steps to train on with it. If the change "
                "cannot affect the results, pass --ignore_edits once."
            )


def edited_scoring(resolved: Resolved, folder: RunFolder) -> list[str]:
    """The edited flags that keep a run's new scores from being compared with its earlier ones."""
    if resolved.settings.run.ignore_edits:
        return []
    return [x for x in folder.config.edited_flags(resolved.code_digests) if x in _SCORING_FLAGS]


def record_edits(resolved: Resolved, steps: Mapping[RunFolder, int], changes: list[Change]) -> None:
    """Makes the edited code that of each folder's run, which continues from its step."""
    digests, news = resolved.code_digests, set[str]()
    for folder, step in steps.items():
        if edited := folder.config.edited_flags(digests):
            folder.write_edits({name: digests[name] for name in edited}, step)
            news.update(edited if step else ())
    news -= {change.name for change in changes}  # Another object has a warning of its own.
    if news and not resolved.settings.run.ignore_edits:
        _logger.warning(
            "%s has changed since this run last trained. It goes on with the new version, and "
            "keeps its flags and what it has learned. To start afresh, choose another --run_dir.",
            _describe(sorted(news), resolved),
        )


def _describe(names: list[str], resolved: Resolved) -> str:
    what = "code or the state" if resolved.fingerprints.keys() & names else "code"
    flags = (f"--{name}={without_digest(resolved.texts[name])}" for name in names)
    return f"The {what} of {' and '.join(flags)}"
