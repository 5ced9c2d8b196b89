"""From a command line to typed settings.

Later layers win: the defaults or an existing run's own settings, then the files that Hydra composes, then the values.
"""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from esopt.config.arguments import did_you_mean, parse_arguments
from esopt.config.fields import Setting, settings_of, validate
from esopt.config.groups import compose, groups
from esopt.config.methods import all_methods, find_method, is_read_by
from esopt.config.schema import QUICKSTART_MODEL, Config
from esopt.config.stored import saved_settings
from esopt.config.tasks import TASKS
from esopt.config.values import literal, parse_text, parse_value
from esopt.errors import EsoptError

log = logging.getLogger(__name__)


def configure(*arguments: str) -> Config:
    """The settings that these command-line arguments give."""
    parsed = parse_arguments(arguments)
    typed, folders = parsed.values, parsed.config_dirs
    run_dir = parse_text(typed.get("run_dir", "null"))
    saved = literal(saved_settings(Path(run_dir).expanduser()) or {}) if run_dir else {}

    choices = {group: typed.pop(group) for group in groups(folders) if group in typed}
    choices |= {group: "null" for group in groups(folders) if typed.pop(f"~{group}", None) is not None}
    files = compose(folders, choices, parsed.config_name) if choices or parsed.config_name else {}
    files.pop("_target_", None)
    # A task or method that the command line chooses replaces that of a preset.
    chosen = compose(folders, {"task": choices["task"]}) if "task" in choices else {}
    layers = [saved, files, chosen, {"task": {"name": typed["task.name"]}} if "task.name" in typed else {}]
    task = next(filter(None, map(_task_name, reversed(layers))), "clues")
    if task not in TASKS:
        raise EsoptError(f"task must be one of {', '.join(TASKS)}, not {task}.")
    kind, of_method = find_method(choices.get("method") or files.get("method") or saved.get("method", "es"), folders)
    asks_for_files = parsed.config_name or choices.keys() - {"task", "method"}
    if task == "clues" and not (saved or asks_for_files):
        layers.insert(0, _quickstart(typed.get("model.name", QUICKSTART_MODEL)))

    defaults = kind(task=TASKS[task]())
    known = dict(settings_of(defaults))
    settings = [
        (key, value)
        for layer in ({} if saved else of_method, *layers)
        for key, value in _flatten(layer, known)
        if key not in ("method", "_target_") and is_read_by(kind, key, folders)
        if not (key.startswith("task.") and _task_name(layer) not in (None, task))
    ]
    unread = []
    for key, text in typed.items():
        if key.startswith("~"):  # back to its default
            settings = list(_without(key[1:], settings, known))
        elif is_read_by(kind, key, folders) or key.partition(".")[0] in Config.sections:  # `probe` reads these anyway
            settings.append((key, _parse(key, text, known)))
        elif not setting_of(key, folders):
            raise EsoptError(_unknown_key(key, [k for m in all_methods(folders) for k, _ in settings_of(m())], task))
        unread += [] if is_read_by(kind, key, folders) else [key]
    config = _build(defaults, known, settings)
    if unread:  # no error, for sweeps over methods
        own = " and ".join(f"{section}.*" for section in config.sections)
        log.warning(f"method={config.method} trains with {own}, so {', '.join(unread)} will not affect training.")
    return config


def _quickstart(model: str) -> dict[str, Any]:
    """Its sizes suit any model. Its steps are several times too large for most, and go with its choice of tensors."""
    preset = compose((), {"preset": "quickstart"})
    if model != QUICKSTART_MODEL:
        del preset["es"]["sigma"], preset["es"]["alpha"], preset["es"]["parameters"], preset["rl"]["learning_rate"]
    return preset


def setting_of(key: str, folders: Sequence[Path] = ()) -> Setting | None:
    """The setting that holds this key, under any task and method."""

    def candidates() -> Iterator[Config]:
        yield from (Config(task=task()) for task in TASKS.values())
        yield from (method() for method in all_methods(folders))

    return next(filter(None, (_holder(key, dict(settings_of(config))) for config in candidates())), None)


def _holder(key: str, known: dict[str, Setting]) -> Setting | None:
    """Any key may follow that of a dict."""
    above = (s for name, s in known.items() if isinstance(s.default, dict) and key.startswith(f"{name}."))
    return known.get(key) or next(above, None)


def _task_name(layer: dict[str, Any]) -> str | None:
    task = layer.get("task")
    return task.get("name") if isinstance(task, dict) else task


def _parse(key: str, text: str, known: dict[str, Setting]) -> Any:
    if key in known and (kind := known[key].marks.get("text")):
        return literal(parse_text(text, kind))
    holder = _holder(key, known)
    return parse_value(key, text, may_be_prose=bool(holder and isinstance(holder.default, dict)))


def _flatten(settings: dict[str, Any], known: dict[str, Setting], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict) and f"{prefix}{name}" not in known:
            yield from _flatten(value, known, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _without(gone: str, settings: list[tuple[str, Any]], known: dict[str, Setting]) -> Iterator[tuple[str, Any]]:
    if not (_holder(gone, known) or any(key.startswith(f"{gone}.") for key in known)):
        raise EsoptError(_unknown_key(gone, list(known), ""))
    for key, value in settings:
        if isinstance(value, dict):
            yield key, {name: item for name, item in value.items() if not f"{key}.{name}.".startswith(f"{gone}.")}
        elif not f"{key}.".startswith(f"{gone}."):
            yield key, value


def _build(defaults: Config, known: dict[str, Setting], settings: list[tuple[str, Any]]) -> Config:
    tree = OmegaConf.structured(defaults)
    for key, value in settings:
        if not _holder(key, known):
            raise EsoptError(_unknown_key(key, list(known), defaults.task.name))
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
    if key in ("hydra.run.dir", "hydra.sweep.dir"):
        return f"There is no setting {key}. Give run_dir in its place."
    owners = [name for name, kind in TASKS.items() if key.startswith("task.") and hasattr(kind(), key.split(".")[1])]
    if owners and task and task not in owners:
        return f"{key} is a setting of task={' and task='.join(owners)}, and the task is {task}."
    return f"There is no setting {key}. {did_you_mean(key, dict.fromkeys(known)) or '`esopt train --cfg` lists them.'}"
