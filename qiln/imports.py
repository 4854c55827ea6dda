"""Imports users' objects by their import paths, and the packages of optional extras."""

import contextlib
import contextvars
import functools
import importlib
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from qiln.errors import UsageError, suggest

_working_directory = contextvars.ContextVar[Path | None]("working_directory", default=None)


@contextlib.contextmanager
def fixed_working_directory() -> Iterator[None]:
    """Keeps looking for modules in today's working directory, even if a user's code leaves it."""
    token = _working_directory.set(working_directory())
    try:
        yield
    finally:
        _working_directory.reset(token)


def working_directory() -> Path:
    """The folder in which users' modules are looked for first."""
    return _working_directory.get() or Path.cwd()


def import_user_module(name: str) -> ModuleType:
    """Imports a user's module, which may lie in the working directory."""
    if is_standard_library(name):
        raise _standard_library_error(name)
    if "__main__" in name.split(".")[1:]:
        raise UsageError(f"{name!r} is a program, and importing it would start it.")
    _search_working_directory()
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise UsageError(f"Cannot import {name!r}: {type(error).__name__}: {error}") from error


def import_object(path: str) -> Any:
    """Returns the object that `module:name` names, unless it is from the standard library."""
    module_name, _, name = path.partition(":")
    module = import_user_module(module_name)
    if not hasattr(module, name):
        raise UsageError(f"Module {module_name!r} has no {name!r}.{suggest(name, dir(module))}")
    value = getattr(module, name)
    if is_standard_library(defining_module(value)):  # The module only imported it.
        raise _standard_library_error(path)
    return value


def import_path(value: object) -> str | None:
    """Returns the `module:name` by which another process finds `value`, if there is one."""
    module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is value:
        return f"{module}:{name}"
    return None


def module_locations(name: str) -> Iterator[Path]:
    """Yields the files and folders that importing `name` would use, without importing anything."""
    _search_working_directory()
    package, *submodules = name.split(".")
    try:
        spec = importlib.util.find_spec(package) if package else None
    except ValueError:  # A script or a notebook has no spec.
        return
    while spec:
        folders = list(spec.submodule_search_locations or ())
        yield from map(Path, [spec.origin] if spec.has_location and spec.origin else [])
        yield from map(Path, folders)
        spec = PathFinder.find_spec(submodules.pop(0), folders) if submodules else None


def is_standard_library(module_name: str) -> bool:
    """Goes by where the module lies, because a user's own may have a name such as `trace`."""
    package = module_name.partition(".")[0]
    if package in ("", "__main__"):
        return False
    places = list(module_locations(package))
    if not places:  # It is built into the interpreter, or does not exist.
        return package in sys.stdlib_module_names
    homes = Path(sysconfig.get_path("stdlib")), Path(sys.base_prefix, "DLLs")
    return any(map(places[0].is_relative_to, homes)) and not is_installed(places[0])


def is_installed(file: Path) -> bool:
    """Whether a file belongs to a package that pip or the system has installed."""
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def import_extra(name: str, extra: str) -> ModuleType:
    """Imports a package of an optional extra, or says how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise _missing_extra(extra, error) from error


def require_extra(name: str, extra: str) -> None:
    """Says how to install a package of an optional extra if it is absent. It imports nothing."""
    spec = importlib.util.find_spec(name)
    if not (spec and spec.origin):  # A mere folder of that name, as W&B makes, has no origin.
        raise _missing_extra(extra, f"No module named {name!r}")


def _missing_extra(extra: str, cause: object) -> UsageError:
    return UsageError(
        f"This needs the {extra!r} extra ({cause}). In qiln's checkout, run:\n"
        f'  {sys.executable} -m pip install ".[{extra}]"'
    )


def _search_working_directory() -> None:
    if str(working_directory()) not in sys.path:
        sys.path.insert(0, str(working_directory()))


def defining_module(value: object) -> str:
    """The name of the module whose code a call of `value` would run, or "" if none is known."""
    if isinstance(value, functools.partial):
        return defining_module(value.func)
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, type):
        # A class that was made at run time bears the name of the module that made it, as `abc`.
        return value.__module__ if import_path(value) else ""
    if inspect.isbuiltin(value) and not value.__module__:
        return type(value.__self__).__module__
    return (getattr(value, "__module__", "") or "") if callable(value) else ""


def _standard_library_error(name: str) -> UsageError:
    return UsageError(
        f"{name!r} is from Python's standard library, which holds no environment and no part of "
        "an agent. If you meant a module of your own, give it another name."
    )
