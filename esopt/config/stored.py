"""The settings that a run has stored: reading them, comparing them, and naming a directory after them.

A setting that a run does not know counts as its default, so a new one neither blocks an old run nor renames it.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from esopt.config.fields import settings_of
from esopt.config.schema import Config
from esopt.errors import EsoptError
from esopt.io import check_format
from esopt.seeds import digest

NEVER_IN_NAME = (
    "batch.kernels",
    "cluster",
    "vllm",
    "eval.patience",
    "eval.stop_after_hours",
    "log.report_to",
    "log.project",
)
ANY_FILE = "<file>:"
OF_THE_MACHINE = ("run_dir", "cluster", "vllm", "log")
_SECRET_NAME = re.compile(r"(?i)(key|token|secret|password|passwd|auth|authorization|credentials?|cookies?|headers)$")


def saved_settings(run_dir: Path) -> dict[str, Any] | None:
    path = run_dir / "config.yaml"
    if not path.is_file():
        return None
    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise EsoptError(f"{path} is damaged: {error}") from error
    if not (isinstance(settings, dict) and "format" in settings):
        raise EsoptError(f"{path} was not written by esopt. Choose another run_dir.")
    check_format(version := settings.pop("format"), path)
    if version == 1 and settings.get("task", {}).get("name") == "prompts":
        settings["task"]["held_out"] = 0.0  # it trains on every row
    if version == 1 and "es" in settings:
        settings["es"]["parameters"] = "all"
    if settings.get("log", {}).pop("tensorboard", False):
        settings["log"]["report_to"] = "tensorboard"
    return settings


def default_path(config: Config) -> str:
    settings = config.in_use()
    for key, (value, default, _) in settings_of(config):
        section, _, name = key.rpartition(".")
        if key in NEVER_IN_NAME or (value == default and name not in config.always_in_name.get(section, "").split()):
            (settings.get(section, {}) if section else settings).pop(name, None)
    settings["log"]["tensorboard"] = "tensorboard" in config.log.dashboards  # as the names of stored runs have it
    return f"runs/{config.task.name}-{digest(settings)}"


def training_settings(config: Config, stored: dict[str, Any] | None = None) -> dict[str, Any]:
    """Those that may not change on resuming, by key. The values are those of `config`, or else the `stored` ones."""
    values, in_use = dict(flattened(config.in_use() if stored is None else stored)), config.in_use()
    found: dict[str, Any] = {}
    for key, (_, default, marks) in settings_of(config):
        if key.partition(".")[0] in in_use and not marks.get("free"):
            inner = {name: value for name, value in values.items() if name.startswith(f"{key}.")}
            value = values.get(key, default)
            if marks.get("text") == "code" and ":" in (value or ""):  # it may move, but not give way to another name
                value = ANY_FILE + value.rpartition(":")[2]
            found |= inner if isinstance(default, dict) else {key: list(value) if isinstance(value, tuple) else value}
    return found


def shareable(settings: dict[str, Any]) -> dict[str, Any]:
    """For a model card or a dashboard: without the user's folders, addresses and what is named like a credential."""

    def cleaned(name: object, value: Any) -> Any:
        if isinstance(value, str | dict | list) and _SECRET_NAME.search(str(name)):
            return "<hidden>"
        if isinstance(value, dict):
            return {key: cleaned(key, item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [cleaned(name, item) for item in value]
        if isinstance(value, str) and re.match(r"~?/.*/", value):
            return Path(value).name
        return re.sub(r"\w+://\S+", "<hidden>", value) if isinstance(value, str) else value

    return cleaned("", {key: value for key, value in settings.items() if key not in OF_THE_MACHINE})


def changes_between(was: dict[str, Any], now: dict[str, Any]) -> str:
    changed = [key for key in was | now if not _same(was.get(key), now.get(key))]
    changed = [key for key in changed if key in ("method", "task.name")] or changed  # these explain the rest
    return "; ".join(f"{key} was {was.get(key)!r} and is now {now.get(key)!r}" for key in changed)


def _same(was: Any, now: Any) -> bool:
    if isinstance(was, float) and isinstance(now, float):  # format 1 has its sigma only as the schedule rounded it
        return math.isclose(was, now, rel_tol=1e-14)
    if isinstance(was, str) and isinstance(now, str) and was.startswith(ANY_FILE):
        return now.endswith(was.removeprefix("<file>"))
    return was == now


def flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
