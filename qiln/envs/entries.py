"""Chooses the entries of a Dict or Tuple observation that the network sees."""

from collections.abc import Sequence
from typing import Any

from gymnasium import spaces

from qiln.envs.codec import MASK_KEY, describe_path, leaf_spaces
from qiln.errors import UsageError, suggest
from qiln.types import Path

_READABLE = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


def key_of(path: Path) -> str:
    """Spells a path as `--observation_keys` takes it, as in `goal.0`."""
    return ".".join(map(str, path))


def not_picked(space: Any, keys: Sequence[str]) -> tuple[Path, ...]:
    """Returns the arrays that `--observation_keys` leaves out. A mask is always kept."""
    if not keys:
        return ()
    names = {
        path: [key_of(path[: depth + 1]) for depth in range(len(path))]  # It and its parents.
        for path, _ in leaf_spaces(space)
    }
    known = list(dict.fromkeys(name for path in names for name in names[path]))
    if not known:
        raise UsageError(
            "--observation_keys picks entries of a Dict or Tuple observation, and this one is a "
            f"{type(space).__name__}. Leave the flag out."
        )
    for key in keys:
        if key not in known:
            raise UsageError(
                f"--observation_keys names {key!r}, and the observation has only: "
                f"{', '.join(known)}.{suggest(key, known)}"
            )
    return tuple(x for x in names if x[0] != MASK_KEY and set(keys).isdisjoint(names[x]))


def unreadable(space: Any) -> tuple[Path, ...]:
    """Returns the entries that no network can read, such as text, if there are others beside."""
    leaves = {path: inner for path, inner in leaf_spaces(space) if path[:1] != (MASK_KEY,)}
    found = tuple(path for path, inner in leaves.items() if not isinstance(inner, _READABLE))
    return found if len(found) < len(leaves) else ()


def changing_entry_error(path: Path, readable: Sequence[Path]) -> UsageError:
    return UsageError(
        f"qiln cannot read the {describe_path('observation', path)}, and it has changed, so the "
        "task may depend on it. Turn it into numbers in a wrapper, or start a run without "
        f"it: --observation_keys={','.join(map(key_of, readable))}"
    )
