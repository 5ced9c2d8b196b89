"""One value of the command line, in Hydra's grammar. Paths and text are taken as typed."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from esopt.errors import EsoptError


def parse_hydra(text: str) -> Override | None:
    """The value in Hydra's grammar, if it fits."""
    with suppress(HydraException):
        return OverridesParser.create().parse_override(f"key={text}")
    return None


def parse_text(text: str, kind: str = "name") -> str | None:
    parsed = parse_hydra(text) if text.startswith(("'", '"')) else None
    value: Any = None if text == "null" else parsed.value() if parsed and not parsed.is_sweep_override() else text
    # Paths are saved in full, so that a run can be used from any directory.
    path, colon, attribute = (value or "").rpartition(":") if kind == "code" else (value, "", "")
    is_local = {"path": Path.is_file, "code": Path.is_file, "folder": Path.is_dir, "file or folder": Path.exists}
    if path and kind in is_local and is_local[kind](local := Path(path).expanduser()):
        return f"{local.absolute()}{colon}{attribute}"
    return value


def parse_value(key: str, text: str, may_be_prose: bool = False) -> Any:
    if text.startswith("["):
        with suppress(ValueError):
            return json.loads(text)  # unlike Hydra's grammar it knows \n, which stop strings need
    parsed = parse_hydra(text)
    if parsed and parsed.is_sweep_override() and not may_be_prose:
        raise EsoptError(f"{key}={text} gives several values. Add -m to sweep over them, or write a list as [a,b].")
    return parsed.value() if parsed and not parsed.is_sweep_override() else literal(text)


def literal(value: Any) -> Any:
    """Escapes what OmegaConf would read as an interpolation."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
