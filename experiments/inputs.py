"""What a cell depends on besides its arguments: presets, task files, model folders, and task and grading code."""

import hashlib
import json
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import esopt
from esopt import code_fingerprint, write_whole

PATH_KEYS = ("task.train", "task.eval", "task.validation", "model.name")
CODE_KEYS = ("task.env", "task.reward", "hook")
EXPERIMENTS = Path(__file__).resolve().parent
PLANS = ("__main__.py", "protocol.py", "tables.py")  # they reach a cell through its arguments


class Inputs:
    """Keeps a result from passing for that of inputs which have changed since. Each is read once."""

    def __init__(self) -> None:
        self._preset, self._content = cache(_preset), cache(_content)
        self._code = cache(lambda code: code_fingerprint(code, skip=_is_machinery))

    def note(self, work: Callable[..., Any], arguments: Any, path: Path) -> None:
        write_whole(path, json.dumps(self._read(work, arguments)))

    def changed(self, work: Callable[..., Any], arguments: Any, path: Path) -> str | None:
        """The first that is not as it was noted. Any that were never noted are noted now."""
        noted, now = json.loads(path.read_bytes()) if path.exists() else {}, self._read(work, arguments)
        if now.keys() - noted.keys():
            write_whole(path, json.dumps(now | noted))
        return next(_differences(noted, now), None)

    def _read(self, work: Callable[..., Any], arguments: Any) -> dict[str, Any]:
        given = dict(argument.partition("=")[::2] for argument in strings_in(arguments))
        paths = [Path(given[key]).expanduser() for key in PATH_KEYS if key in given]
        found: dict[str, Any] = {str(path): self._content(path) for path in paths if path.exists()}
        if "preset" in given:
            found[f"preset {given['preset']}"] = preset = self._preset(given["preset"], given.get("method"))
            given = {f"task.{key}": value for key, value in preset["task"].items()} | {"hook": preset["hook"]} | given
        found |= {f"the code of {given[key]}": self._code(given[key]) for key in CODE_KEYS if given.get(key)}
        return found | {"the code that runs and grades it": self._code(work)}


def _is_machinery(file: Path) -> bool:
    """What all experiments share changes with esopt's releases, and makes no result stale."""
    shared = file.parent == EXPERIMENTS or file.is_relative_to(EXPERIMENTS.with_name("baselines"))
    return shared or (file.parent.parent == EXPERIMENTS and file.name in PLANS)


def strings_in(arguments: Any) -> Iterator[str]:
    for argument in arguments:
        if isinstance(argument, str):
            yield argument
        elif isinstance(argument, list | tuple):
            yield from strings_in(argument)


def _preset(name: str, method: str | None) -> dict[str, Any]:
    settings = esopt.configure(f"preset={name}", *([f"method={method}"] if method else [])).in_use()
    if settings.get("es", {}).get("parameters") == "auto":  # the preset leaves it to each run, which records it
        del settings["es"]["parameters"]
    return settings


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
