"""Hydra's config groups and primary configs, from the user's folders, ./configs and the installed configs."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl  # `hydra.compose` fails inside a user's own Hydra app
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from esopt.errors import EsoptError
from esopt.seeds import digest

FIRST, LAST = ("method", "task"), ("preset", "experiment")  # groups. Later ones win.


def options(folders: Sequence[Path], group: str) -> list[str]:
    files = (file for folder in _search_path(folders) for file in (folder / group).rglob("*.yaml"))
    return sorted({file.with_suffix("").as_posix().rpartition(f"/{group}/")[2] for file in files})


def groups(folders: Sequence[Path]) -> list[str]:
    found = {file.parent.name for folder in _search_path(folders) for file in folder.glob("*/*.yaml")}
    return [*FIRST, *sorted(found - {*FIRST, *LAST, "hydra"}), *LAST]


def compose(folders: Sequence[Path], choices: Mapping[str, str], primary: str | None = None) -> dict[str, Any]:
    """What Hydra makes of these options, with interpolations still open."""
    for group, option in choices.items():
        if option not in (known := options(folders, group)) and option != "null" and not option.startswith("["):
            raise EsoptError(
                f"There is no {group} {option}: {group} must be one of {', '.join(known)}. "
                f"Yours go in configs/{group}/, or in a folder that you give as --config-dir."
            )
    path = _search_path(folders)
    stamps = tuple((file, file.stat().st_mtime_ns) for folder in path for file in folder.rglob("*.yaml"))
    try:
        return copy.deepcopy(_compose(path, tuple(choices.items()), primary and primary.removesuffix(".yaml"), stamps))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        what = " ".join(filter(None, [primary, *(f"{group}={option}" for group, option in choices.items())]))
        raise EsoptError(f"{what}: {str(error).partition('Config search path:')[0].strip()}") from error


@lru_cache(64)
def _compose(path: tuple[Path, ...], choices: tuple[tuple[str, str], ...], primary: str | None, _: object) -> Any:
    search = create_config_search_path(None)
    for folder in reversed(path):
        search.prepend("esopt", f"file://{folder}")
    loader = ConfigLoaderImpl(search)
    # Every group is in the defaults list, unset, so that the command line and other files can override it.
    own = loader.repository.load_config(f"{primary}.yaml") if primary else None
    named = {entry.group for entry in (own and own.defaults_list) or () if not getattr(entry, "override", True)}  # type: ignore[attr-defined]
    first, last = (
        [{g: None} for g in groups(path) if g not in named and (g in LAST) == late] for late in (False, True)
    )
    defaults = ["_self_", *first, *filter(None, [primary]), *last]
    ConfigStore.instance().store(name := f"esopt-{digest(defaults)}", {"defaults": defaults})
    with warnings.catch_warnings(action="ignore"):  # about the order of Hydra 1.0
        overrides = [f"{group}={'[]' if option == 'null' else option}" for group, option in choices]
        tree = loader.load_configuration(name, overrides, RunMode.RUN, False)
    settings: Any = OmegaConf.to_container(tree)
    del settings["hydra"]
    for group in ("method", *LAST):  # with or without `# @package _global_`
        if isinstance(settings.get(group), dict):
            settings = OmegaConf.to_container(OmegaConf.merge(settings | {group: None}, settings[group]))
    return {key: value for key, value in settings.items() if not (key in ("method", *LAST) and value is None)}


def _search_path(folders: Sequence[Path]) -> tuple[Path, ...]:
    if missing := next((folder for folder in folders if not folder.is_dir()), None):
        raise EsoptError(f"--config-dir: there is no folder {missing}.")
    installed = spec.submodule_search_locations if (spec := find_spec("esopt_configs")) else None
    found = (Path(str(folder)).resolve() for folder in (*folders, "configs", *(installed or ())))
    return tuple(dict.fromkeys(filter(Path.is_dir, found)))
