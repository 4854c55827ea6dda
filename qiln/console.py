"""Messages and warnings on stderr, which may be missing, closed or replaced by any object."""

import contextlib
import logging
import sys

from qiln.redaction import redact_message


def say(text: str) -> None:
    """Prints a line on stderr, if that is possible."""
    # Ctrl-C also ends a `tee` that reads stderr, and the run must still go on to save.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(f"{redact_message(text)}\n")
        sys.stderr.flush()


def is_terminal() -> bool:
    """Whether stderr is a terminal."""
    with contextlib.suppress(AttributeError, ValueError):
        return bool(sys.stderr.isatty())
    return False


class WarningPrinter(logging.Handler):
    """Prints qiln's warnings as `Warning: ...`, unless the program has set up logging itself.

    Some libraries call a bare `logging.basicConfig()` when they first log. The handler that this
    adds does not count as the program's own, and is kept from printing the warning a second time.
    """

    def __init__(self) -> None:
        super().__init__(logging.WARNING)

    def emit(self, record: logging.LogRecord) -> None:
        # This is the first handler of qiln's records, so no other one sees a secret.
        if (message := redact_message(record.getMessage())) != record.getMessage():
            record.msg, record.args = message, ()
        logger = logging.getLogger("qiln")
        handlers = logger.handlers + (logging.root.handlers if logger.propagate else [])
        others = [handler for handler in handlers if handler is not self]
        if not all(map(_is_bare, others)):
            return
        record.is_printed = True
        for handler in others:
            handler.addFilter(_is_unprinted)
        text = f"Warning: {record.getMessage()}"
        if is_terminal():
            from tqdm import tqdm

            tqdm.write(text, sys.stderr)  # This puts it above the progress bar.
        else:
            say(text)


def _is_bare(handler: logging.Handler) -> bool:
    on_stderr = getattr(handler, "stream", None) in (sys.stderr, sys.__stderr__)
    return on_stderr and getattr(handler.formatter, "_fmt", None) == logging.BASIC_FORMAT


def _is_unprinted(record: logging.LogRecord) -> bool:
    return not hasattr(record, "is_printed")
