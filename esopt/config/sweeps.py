"""The runs that a sweep's arguments ask for: one for each combination of values, in Hydra's sweep grammar."""

import os
import re
from itertools import product
from pathlib import Path

from hydra.core.override_parser.types import ChoiceSweep, QuotedString

from esopt.config.arguments import CommandLine
from esopt.config.compose import configure, setting_of
from esopt.config.fields import Setting
from esopt.config.values import parse_hydra
from esopt.errors import EsoptError
from esopt.seeds import digest

MAX_CELLS = 10_000
QUOTED = re.compile(r"""(["'])(?:\\.|(?!\1).)*\1""", re.DOTALL)


def sweep_cells(given: CommandLine) -> dict[Path, list[str]]:
    """Each cell's run directory, and its arguments for `configure`."""
    choices = {key: _choices(key, text, given.config_dirs) for key, text in given.values.items() if key != "run_dir"}
    swept = sorted(key for key, values in choices.items() if len(values) > 1)
    fixed = {key: values[0] for key, values in choices.items() if key not in swept}
    named = {"--config-name": given.config_name} if given.config_name else {}
    root = Path(given.values.get("run_dir") or f"runs/sweep-{digest(fixed | named)}")
    cells = {}
    for values in product(*(choices[key] for key in swept)):
        cell = dict(zip(swept, values, strict=True))
        cells[root / _folder_name(cell)] = given._replace(values=fixed | cell).words
        if len(cells) > MAX_CELLS:
            raise EsoptError(f"A sweep may have at most {MAX_CELLS:,} runs.")
    _refuse_if_none_can_run(list(cells.values()))
    return {folder: [*words, f"run_dir={folder}"] for folder, words in cells.items()}


def _choices(key: str, text: str, folders: list[Path]) -> list[str]:
    setting = setting_of(key, folders) or Setting(None, None, {})  # or a config group
    if _is_one_text(setting, text):
        return [text]
    parsed = parse_hydra(text)
    if setting.marks.get("text", "prose") != "prose" and not text.startswith(("'", '"')):
        return text.split(",")
    if not (parsed and parsed.is_sweep_override()):
        return [text]
    if not parsed.is_discrete_sweep():
        raise EsoptError(f"{key}={text} must list its values, as a,b,c or range(0,3).")
    return [value for _, value in zip(range(MAX_CELLS + 1), parsed.sweep_string_iterator(), strict=False)]


def _is_one_text(setting: Setting, text: str) -> bool:
    """Whether any commas belong to the value. The shell has removed the quotes that would have said so."""
    sweep = parsed.value() if (parsed := parse_hydra(text)) else None
    items = sweep.list if isinstance(sweep, ChoiceSweep) and sweep.simple_form else []
    if (kind := setting.marks.get("text")) == "prose":
        return not (items and all(isinstance(item, QuotedString | None) for item in items))
    if kind:  # the folders of a sweep have commas in their names
        path = text.rpartition(":")[0] if kind == "code" else text
        return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111  (Path raises on a long list)
    has_bare_words = any(isinstance(item, str) for item in items)
    return isinstance(setting.default, dict) and has_bare_words and bool(re.search(r"\s", QUOTED.sub("", text)))


def _folder_name(cell: dict[str, str]) -> str:
    """Depends on the cell's own values alone, so adding values to a sweep leaves the finished cells in place."""
    name = ",".join(f"{key}={text}" for key, text in cell.items()) or "run"
    safe = re.sub(r"[^\w=,.+-]", "_", name, flags=re.ASCII)[:200]
    return name if safe == name else f"{safe}-{digest(name)}"


def _refuse_if_none_can_run(cells: list[list[str]]) -> None:
    """A misspelt key is reported once. A value that only some cells have fails only those."""
    for arguments in cells:
        try:
            configure(*arguments)
            return
        except EsoptError:
            if arguments is cells[-1]:
                raise
