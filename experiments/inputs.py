"""What a cell reads besides its arguments: presets, task files and model folders."""

import hashlib
import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import esopt
from esopt.files import write_whole

PATH_KEYS = ("task.train", "task.eval", "task.validation", "model.name")


class Inputs:
    """Keeps a result from passing for that of inputs which have changed since. Each is read once."""

    def __init__(self) -> None:
        self._preset, self._content = cache(_preset), cache(_content)

    def note(self, arguments: Any, path: Path) -> None:
        write_whole(path, json.dumps(self._read(arguments)))

    def changed(self, arguments: Any, path: Path) -> str | None:
        """The first that is not as it was noted."""
        noted = json.loads(path.read_bytes()) if path.exists() else {}
        return next(_differences(noted, self._read(arguments)), None)

    def _read(self, arguments: Any) -> dict[str, Any]:
        given = dict(argument.partition("=")[::2] for argument in _strings(arguments))
        paths = [Path(given[key]).expanduser() for key in PATH_KEYS if key in given]
        found: dict[str, Any] = {str(path): self._content(path) for path in paths if path.exists()}
        if "preset" in given:
            found[f"preset {given['preset']}"] = self._preset(given["preset"], given.get("method"))
        return found


def _strings(arguments: Any) -> Iterator[str]:
    for argument in arguments:
        if isinstance(argument, str):
            yield argument
        elif isinstance(argument, list | tuple):
            yield from _strings(argument)


def _preset(name: str, method: str | None) -> dict[str, Any]:
    return esopt.configure(f"preset={name}", *([f"method={method}"] if method else [])).in_use()


def _content(path: Path) -> str:
    """Of a file, or of those in a folder that are not hidden."""
    shown = (file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts))
    total = hashlib.sha256()
    for file in filter(Path.is_file, [path, *sorted(shown)]):
        with file.open("rb") as opened:
            total.update(hashlib.file_digest(opened, "sha256").digest())
    return total.hexdigest()


def _differences(was: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    """A setting that only one side has came with an upgrade, and does not count."""
    for key in (key for key in was if key in now):
        if isinstance(was[key], dict) and isinstance(now[key], dict):
            yield from (f"{key}: {inner}" for inner in _differences(was[key], now[key]))
        elif was[key] != now[key]:
            yield key
