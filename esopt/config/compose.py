"""From `key=value` arguments to typed settings.

Later layers win: the defaults or an existing run's own settings, then a preset, then the arguments.
"""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from esopt.config import METHODS, QUICKSTART, QUICKSTART_MODEL, TASKS, Config, is_read_by, validate
from esopt.config.stored import saved_settings
from esopt.errors import EsoptError

log = logging.getLogger(__name__)

FILE_KEYS = ("task.train", "task.eval", "task.validation")
CODE_KEYS = ("task.env", "task.reward", "hook")
EVOLVING_KEYS = ("evolving.instructions", "evolving.prefix", "evolving.embedder")
# These are taken as typed.
TEXT_KEYS = (
    "run_dir",
    "out",
    "skill",
    "cluster",
    "model.name",
    "model.revision",
    *FILE_KEYS,
    *CODE_KEYS,
    *EVOLVING_KEYS,
)
OPEN_SECTIONS = ("task.args", "task.eval_args", "vllm")  # any key may follow


def configure(*arguments: str) -> Config:
    """The settings that these command-line arguments give."""
    given = {key: parse_value(key, text) for key, text in map(split_argument, arguments)}
    saved = saved_settings(Path(given["run_dir"]).expanduser()) if given.get("run_dir") else None
    earlier = dict(_flatten(_literal(saved or {})))
    preset = dict(_flatten(_preset(given.pop("preset")))) if "preset" in given else {}
    if "task" in given:
        given["task.name"] = given.pop("task")
    chosen = earlier | preset | given
    task, method = str(chosen.get("task.name", "clues")), str(chosen.get("method", "es"))
    for key, value, known in (("task", task, TASKS), ("method", method, METHODS)):
        if value not in known:
            raise EsoptError(f"{key} must be one of {', '.join(known)}, not {value}.")
    earlier, preset = (
        layer if layer.get("task.name", task) == task else {k: v for k, v in layer.items() if not k.startswith("task.")}
        for layer in (earlier, preset)
    )
    if not (saved or preset) and task == "clues" and given.get("model.name", QUICKSTART_MODEL) == QUICKSTART_MODEL:
        preset = QUICKSTART
    preset = {key: value for key, value in preset.items() if is_read_by(method, key)}
    given = {key: _literal(value) if key in TEXT_KEYS else value for key, value in given.items()}
    config = _build(task, [*earlier.items(), *preset.items(), *given.items()])
    if unread := [key for key in given if not is_read_by(method, key)]:  # no error, for sweeps over methods
        own = " and ".join(f"{section}.*" for section in config.sections)
        log.warning(f"method={method} trains with {own}, so {', '.join(unread)} will not affect training.")
    return config


def split_argument(argument: str) -> tuple[str, str]:
    key, equals, text = argument.partition("=")
    if not (key and equals):
        raise EsoptError(f"Arguments look like key=value, but got {argument!r}. Quote a value that has spaces.")
    return key.lstrip("+"), text


def parse_hydra(text: str) -> Override | None:
    """The value in Hydra's grammar, if it fits."""
    with suppress(HydraException):
        return OverridesParser.create().parse_override(f"key={text}")
    return None


def parse_value(key: str, text: str) -> Any:
    parsed = parse_hydra(text)
    if key in TEXT_KEYS:
        quoted = parsed and not parsed.is_sweep_override() and text.startswith(("'", '"'))
        value: Any = None if text == "null" else parsed.value() if parsed and quoted else text
        return _anchored(key, value)
    if text.startswith("["):
        with suppress(ValueError):
            return json.loads(text)  # unlike Hydra's grammar it knows \n, which stop strings need
    if parsed and parsed.is_sweep_override() and not key.startswith(OPEN_SECTIONS):
        raise EsoptError(f"{key}={text} gives several values. Add -m to sweep over them, or write a list as [a,b].")
    return parsed.value() if parsed and not parsed.is_sweep_override() else _literal(text)


def _anchored(key: str, value: str | None) -> str | None:
    """Paths are saved in full, so that a run can be used from any directory."""
    if value is None:
        return None
    path, colon, attribute = value.rpartition(":") if key in CODE_KEYS else (value, "", "")
    local = Path(path).expanduser()
    is_path = local.is_dir() if key == "model.name" else key in FILE_KEYS + CODE_KEYS and local.is_file()
    return f"{local.absolute()}{colon}{attribute}" if path and is_path else value


def _literal(value: Any) -> Any:
    """Escapes what OmegaConf would read as an interpolation."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict) and prefix + name not in OPEN_SECTIONS:
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _preset(name: Any) -> Any:
    """A member of the Hydra group `preset`, from the working directory's configs/."""
    if name == "quickstart":
        return QUICKSTART
    folder = Path.cwd() / "configs"
    known = sorted(file.stem for file in folder.glob("preset/*.yaml"))
    if name not in known:
        raise EsoptError(
            f"There is no preset {name} in {folder / 'preset'}. Known: {', '.join(['quickstart', *known])}."
        )
    try:
        with hydra.initialize_config_dir(str(folder), version_base="1.3"):
            settings: Any = OmegaConf.to_container(hydra.compose(overrides=[f"+preset={name}"]))
    except (HydraException, yaml.YAMLError) as error:
        raise EsoptError(f"preset={name}: {error}") from error
    return settings.get("preset", settings)  # with or without `# @package _global_`


def _build(task: str, settings: list[tuple[str, Any]]) -> Config:
    defaults = Config(task=TASKS[task]())
    known = dict(_flatten(asdict(defaults)))
    tree = OmegaConf.structured(defaults)
    for key, value in settings:
        if key not in known and not any(key.startswith(f"{section}.") for section in OPEN_SECTIONS if section in known):
            raise EsoptError(_unknown_key(key, list(known), task))
        try:
            OmegaConf.update(tree, key, value)
        except (OmegaConfBaseException, ValueError) as error:
            raise EsoptError(f"{key} cannot be {value!r}: {str(error).splitlines()[0]}") from error
    try:
        config: Any = OmegaConf.to_object(tree)
    except OmegaConfBaseException as error:
        raise EsoptError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    validate(config)
    return config


def _unknown_key(key: str, known: list[str], task: str) -> str:
    if key.startswith(("hydra/launcher", "hydra.launcher.")):
        return f"{key} is for sweeps. Add -m, also for a single run."
    owners = [name for name, kind in TASKS.items() if key.startswith("task.") and hasattr(kind(), key.split(".")[1])]
    if owners and task not in owners:
        return f"{key} is a setting of task={' and task='.join(owners)}, and the task is {task}."
    similar = [name for name in known if key in name.split(".")] or get_close_matches(key, known, n=1)
    hint = f"Did you mean {' or '.join(similar)}?" if similar else "`esopt train --cfg` lists them."
    return f"There is no setting {key}. {hint}"
