"""Loads a user's function by its path, and checks how it can be called before anything starts."""

import importlib.util
import inspect
import os
import pkgutil
import sys
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from slimerl.system.concurrency import exits_as_errors
from slimerl.types.errors import UsageError

plugin_files: set[str] = set()
"""The source files of the user's functions, by which the event loop tells whose code is blocking it."""

_added_folders: list[str] = []  # the folders that loading plug-ins added to sys.path


@cache
def load_function(path: str) -> Any:
    """Return what `package.module.name` or `file.py:name` names. The working folder is importable."""
    _make_importable(os.getcwd())
    file, _, name = path.rpartition(":")
    function = _from_file(file, name) if file.endswith(".py") else pkgutil.resolve_name(path)
    note_source_file(function)
    return function


def load_plugin(option: str, path: str, load: Callable[[str], Any] = load_function) -> Any:
    """Return the function at `path`, or raise a UsageError that names `option`, such as "--policy-loss"."""
    if path.endswith(".py") and os.path.isfile(path):
        raise UsageError(f"{option} {path} names only a file: add the function's name, as in {path}:NAME")
    try:
        return load(path)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{option} {path} cannot be loaded: {type(error).__name__}: {error}") from error


def check_call(
    named: str,
    function: Any,
    arguments: Sequence[str],
    keywords: Sequence[str] = (),
    awaited: bool = False,
) -> None:
    """Check that `function` takes these arguments, and is an `async def` only if it will be awaited.

    `named` starts the message of the UsageError, as in "--policy-loss my_loss.py:soft_clip".
    """
    if inspect.iscoroutinefunction(function) and not awaited:
        raise UsageError(f"{named} is never awaited, so it must be a plain `def`")
    try:
        inspect.signature(function).bind(*arguments, **dict.fromkeys(keywords))
    except TypeError as error:
        expected = ", ".join([*arguments, *keywords])
        raise UsageError(f"{named} must be callable as ({expected}): {error}") from error


def name_of(function: Any) -> str:
    """Return a name for a function or a callable object, for messages and for the run's record."""
    return getattr(function, "__name__", type(function).__name__)


def note_source_file(function: Any) -> None:
    """Add the file that defines a user's function to `plugin_files`."""
    module = inspect.getmodule(function)
    if module is None or module.__name__.partition(".")[0] in ("slimerl", "slime"):
        return
    if hasattr(function, "__code__"):  # each cell of a notebook is a file of its own
        plugin_files.add(function.__code__.co_filename)
    plugin_files.add(str(getattr(module, "__file__", "")))


async def settle(result: Any) -> Any:
    """Return the result of a call to a plug-in, after awaiting it if the plug-in is an `async def`."""
    with exits_as_errors():
        if inspect.isawaitable(result):
            return await result
        return result


def forget_plugins() -> None:
    """Undo the loading of plug-ins, so that a later run in this process reads their files again."""
    load_function.cache_clear()
    _load_file.cache_clear()
    plugin_files.clear()
    sys.path[:] = [folder for folder in sys.path if folder not in _added_folders]
    _added_folders.clear()


def _make_importable(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
        _added_folders.append(folder)


def _from_file(file: str, name: str) -> Any:
    module = _load_file(Path(file).expanduser().resolve())
    if hasattr(module, name):
        return getattr(module, name)
    # Python's own error would show the module's name, which has a checksum in it.
    functions = [key for key, value in vars(module).items() if inspect.getmodule(value) is module]
    raise AttributeError(f"{file} has no {name!r}; it defines {', '.join(functions) or 'no function'}")


@cache
def _load_file(file: Path) -> ModuleType:
    # The checksum keeps files of one name apart, and away from installed modules.
    name = f"{file.stem}_{zlib.crc32(bytes(file)):08x}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    _make_importable(str(file.parent))
    spec.loader.exec_module(module)
    return module
