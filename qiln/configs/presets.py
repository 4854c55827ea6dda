"""The flag files that ship with qiln."""

from pathlib import Path

_FOLDER = Path(__file__).with_name("presets")


def preset_paths() -> dict[str, Path]:
    """Returns each preset's file by name, in alphabetical order."""
    return dict(sorted((path.stem, path) for path in _FOLDER.glob("*.flags")))


def is_in_preset(origin: str) -> bool:
    """Whether the origin of a flag, such as "taxi.flags, line 3", is one of qiln's presets."""
    return origin.partition(".flags, line ")[0] in preset_paths()


def describe(path: Path) -> str:
    """Returns the first comment line of a flag file."""
    lines = map(str.strip, path.read_text(encoding="utf-8-sig").splitlines())
    return next((line.lstrip("# ") for line in lines if line.startswith("#")), "")
