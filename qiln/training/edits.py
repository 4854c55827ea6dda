"""What becomes of a run whose user has edited its environment, its parts or their inputs."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping

from qiln.configs.inputs import Input, NamedFile, input_digests
from qiln.configs.resolve import Change, Resolved
from qiln.configs.values import without_digest
from qiln.errors import UsageError
from qiln.runs.folder import RunFolder

_logger = logging.getLogger(__name__)

_SCORING_FLAGS = ("env", "eval_opponent")


def refuse_outdated_scores(
    resolved: Resolved, files: list[NamedFile], folders: Iterable[RunFolder], last_step: int
) -> None:
    """Refuses to answer with the score of a seed that finished before an edit."""
    digests, inputs = resolved.code_digests, input_digests(resolved, files)
    for folder in folders if (digests or inputs) and not resolved.settings.run.ignore_edits else ():
        edited = [f"The {x}" for x in folder.config.edited_inputs(inputs)]
        if code := folder.config.edited_flags(digests):
            edited.insert(0, _describe(code, resolved))
        # A seed that crashed in its last evaluation has logged no score, and may go on.
        lines = folder.read_metrics(skip_broken_end=True) if edited else []
        if any(line["step"] >= last_step for line in lines):
            raise UsageError(
                f"{edited[0]} has changed since the run in {folder.path} "
                "finished, so its score is that of the old version. Choose another --run_dir to "
                "train the new one, or raise --total_steps to train on with it. If the change "
                "cannot affect the results, pass --ignore_edits once."
            )


def edited_scoring(resolved: Resolved, files: list[NamedFile], folder: RunFolder) -> list[str]:
    """The edits that keep a run's new scores from being compared with its earlier ones.

    A new secret is none of them, since in mid-run it is nearly always a rotated key.
    """
    if resolved.settings.run.ignore_edits:
        return []
    code = folder.config.edited_flags(resolved.code_digests)
    inputs = folder.config.edited_inputs(input_digests(resolved, files))
    return [
        *(f"the code of --{name}" for name in code if name in _SCORING_FLAGS),
        *(f"the {x}" for x in inputs if not x.is_secret),
    ]


@contextlib.contextmanager
def recording_inputs(
    resolved: Resolved, files: list[NamedFile], steps: Mapping[RunFolder, int], last_step: int
) -> Iterator[None]:
    """Records the secrets and files of each folder's run, which trains from its step meanwhile.

    A file counts only once training has left it alone, since the environment may write a log.
    """
    now, news = input_digests(resolved, files), set[Input]()
    for folder, step in steps.items():
        news.update(folder.config.edited_inputs(now) if step else ())
        before = folder.config.input_digests()
        known = {x: y for x, y in now.items() if x in before or (x.is_secret and step < last_step)}
        folder.write_inputs(before | known, step)
    for one in () if resolved.settings.run.ignore_edits else sorted(news):
        _logger.warning("The %s has changed since this run last trained. It goes on with it.", one)
    try:
        yield
    finally:
        untouched = input_digests(resolved, [file for file in files if file.is_untouched])
        for folder, step in steps.items():
            if step < last_step:
                with contextlib.suppress(UsageError):  # It must not hide why training ended.
                    folder.write_inputs(untouched, step)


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
