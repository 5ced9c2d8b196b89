"""The settings that a run has stored: reading them, comparing them, and naming a directory after them."""

import math
from pathlib import Path
from typing import Any

import yaml

from esopt.config.schema import Config
from esopt.errors import EsoptError
from esopt.io import check_format
from esopt.seeds import digest

# Settings that may change on resuming. Models, data and code are compared by content, so they may move.
FREE_SETTINGS = (
    "run_dir engine workers cluster vllm eval batch log es.generations model.name model.revision model.device "
    "task.eval_args task.train task.eval task.validation task.processes task.timeout task.slow "
    "rl.generations rl.micro_batch_tokens rl.gradient_checkpointing rl.keep"
)


def default_path(config: Config) -> str:
    settings = config.in_use()
    # Not in the names that earlier runs have, which the same command must find.
    del settings["batch"]["kernels"], settings["cluster"], settings["vllm"]
    if settings["task"].get("held_out", 0) is None:
        del settings["task"]["held_out"]
    return f"runs/{config.task.name}-{digest(settings)}"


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
    return settings


def changes_between(was: dict[str, Any], now: dict[str, Any], only_known: bool = False) -> str:
    def same(old: Any, new: Any) -> bool:  # a sigma of format 1 has been through its schedule
        return old == new or (
            isinstance(old, float) and isinstance(new, float) and math.isclose(old, new, rel_tol=1e-14)
        )

    changed = [key for key in (was if only_known else was | now) if not same(was.get(key), now.get(key))]
    changed = [key for key in changed if key in ("method", "task.name")] or changed  # these explain the rest
    return "; ".join(f"{key} was {was.get(key)!r} and is now {now.get(key)!r}" for key in changed)


def training_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if key in ("task.env", "task.reward", "hook") and value:
            flat[key] = value.rpartition(":")[2]  # the file may move, but not give way to another class or function
        elif key not in FREE_SETTINGS.split():
            flat |= training_settings(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return flat
