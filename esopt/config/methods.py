"""Finds a method's class of settings. The Hydra group `method` names it, and the class names its trainer."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from esopt.config.groups import compose, options
from esopt.config.schema import Config
from esopt.errors import EsoptError


def find_method(name: str, folders: Sequence[Path] = ()) -> tuple[type[Config], dict[str, Any]]:
    """The class, and any settings that the method's file gives."""
    if name == Config.method:
        return Config, {}
    settings = compose(folders, {"method": name})
    module, _, attribute = (target := str(settings.pop("_target_", ""))).rpartition(".")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        found = getattr(import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise EsoptError(f"method={name}: cannot import its _target_, {target!r}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Config) and found.method == settings.get("method", name)):
        raise EsoptError(f"method={name}: its _target_ must be a subclass of esopt.Config whose method has that name.")
    return found, settings


def all_methods(folders: Sequence[Path] = ()) -> Iterator[type[Config]]:
    yield Config
    for name in options(folders, "method"):
        with suppress(EsoptError):  # it is reported to whoever asks for that method
            yield find_method(name, folders)[0]


def is_read_by(method: str | type[Config], key: str, folders: Sequence[Path] = ()) -> bool:
    """False for a key in another method's section."""
    kind = find_method(method, folders)[0] if isinstance(method, str) else method
    section = key.partition(".")[0]
    if section in kind.__dataclass_fields__:
        return section in kind.sections or section not in Config.sections
    return not any(section in other.sections for other in all_methods(folders))
