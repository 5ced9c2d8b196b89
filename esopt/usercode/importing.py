"""Imports the code that a setting names, and tells the user's own modules from libraries."""

import ast
import importlib
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from esopt.errors import EsoptError

ESOPT = Path(__file__).resolve().parents[1]
MAY_BE_LISTS = ("task.reward", "task.tools")  # the settings that may name a list of functions

_imported: dict[str, tuple[Path, int]] = {}  # the user's modules that were imported here: the file and its time


def load_named(name: str, key: str) -> Any:
    """The callable that `module:attribute` or `path/file.py:attribute` names. `key` is the setting that holds it.

    One process may start several runs, so a module of that name from another folder, or from before an edit, gives way.
    """
    location, _, attribute = name.rpartition(":")
    if key in MAY_BE_LISTS and name.startswith("["):
        raise EsoptError(f"{key} takes one name. Put the functions in a list in your module, and name that list.")
    if not (location and attribute):
        raise EsoptError(f"{key} must look like my_module:name or path/my_file.py:name, not {name!r}.")
    file = Path(location).absolute() if location.endswith(".py") else None
    if file:
        if not file.is_file():
            raise EsoptError(f"{key}: there is no file {location}.")
        location = file.stem
        sys.path[:] = [str(file.parent), *(folder for folder in sys.path if folder != str(file.parent))]
    elif str(Path.cwd()) not in sys.path:  # as in environment processes
        sys.path.append(str(Path.cwd()))
    _forget_outdated(location)
    before = set(sys.modules)
    try:
        module = importlib.import_module(location)
    except Exception as error:
        raise EsoptError(f"{key}: cannot import {location}.\n{describe(error)}") from error
    finally:
        files = _own_files(sys.modules.keys() - before)
        _imported.update({name: (path, path.stat().st_mtime_ns) for name, path in files.items()})
    if file and not (module.__spec__ and Path(module.__spec__.origin or "").resolve() == file.resolve()):
        raise EsoptError(f"{key}: {file} has the name of another module that is in use. Rename the file.")
    found: Any = getattr(module, attribute, None)
    if key in MAY_BE_LISTS and isinstance(found, list | tuple):
        if not (found and all(map(callable, found))):
            raise EsoptError(f"{key}: {attribute} must be a list of functions, not {found!r:.200}.")
    elif not callable(found):
        raise EsoptError(f"{key}: {getattr(module, '__file__', location)} has no class or function {attribute}.")
    return found


import_named = cache(load_named)  # for environment processes, which serve one run


def _forget_outdated(wanted: str) -> None:
    importlib.invalidate_caches()
    files = _own_files({*_imported, wanted} & sys.modules.keys() - {"__main__"})
    edited = any(
        _imported[name] != (path, path.stat().st_mtime_ns) for name, path in files.items() if name in _imported
    )
    specs = {path: PathFinder.find_spec(name) for name, path in files.items() if "." not in name}
    if edited or any(spec and Path(spec.origin or "").resolve() != path.resolve() for path, spec in specs.items()):
        for name in files:  # all of them, since they may hold on to each other's functions
            del sys.modules[name]
        _imported.clear()


def describe(error: BaseException) -> str:
    """The exception, with the frames of the user's own code."""
    ours = (f"{Path(__file__).parents[1]}/", f"{Path(importlib.__file__).parent}/", "<frozen")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    return "".join(traceback.format_list(frames[-8:]) + traceback.format_exception_only(error)).rstrip()[-4000:]


def is_library(path: Path) -> bool:
    libraries = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])
    return any(map(path.is_relative_to, libraries)) or bool({"site-packages", "dist-packages"} & set(path.parts))


def _own_files(modules: Iterable[str], named: str = "") -> dict[str, Path]:
    files = {name: Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "") for name in sorted(modules)}
    return {n: f for n, f in files.items() if f.suffix == ".py" and (n == named or not is_library(f)) and f.is_file()}


def sources(modules: Iterable[str], named: str = "") -> dict[str, bytes]:
    """By their path in a folder of the import path. Installed libraries are left out, except the module `named`."""
    return {
        name.replace(".", "/") + ("/__init__.py" if file.stem == "__init__" else ".py"): file.read_bytes()
        for name, file in _own_files(modules, named).items()
    }


def fingerprint(files: dict[str, bytes]) -> str:
    """Comments and layout do not count."""
    return sha256("".join(ast.unparse(ast.parse(source)) for source in files.values()).encode()).hexdigest()[:16]
