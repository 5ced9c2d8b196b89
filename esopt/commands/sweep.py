"""`esopt train -m`: a run for each combination of values, in Hydra's sweep grammar."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from hydra.core.override_parser.types import ChoiceSweep, QuotedString

from esopt.errors import EsoptError
from esopt.launching import Launcher, call
from esopt.overrides import CODE_KEYS, OPEN_SECTIONS, TEXT_KEYS, configure, parse_hydra
from esopt.seeds import digest

log = logging.getLogger(__name__)

MAX_CELLS = 10_000
PROSE_KEYS = ("skill", "evolving.instructions", "evolving.prefix")
QUOTED = re.compile(r"""(["'])(?:\\.|(?!\1).)*\1""", re.DOTALL)


def sweep(given: dict[str, str]) -> int:
    """Each cell is a process of its own, so no crash or lack of memory in one can harm the next."""
    launcher = Launcher.take_from(given)
    choices = {key: _choices(key, text) for key, text in given.items() if key != "run_dir"}
    swept = sorted(key for key, values in choices.items() if len(values) > 1)
    fixed = {key: values[0] for key, values in choices.items() if key not in swept}
    root = Path(given.get("run_dir") or f"runs/sweep-{digest(fixed)}")
    cells = {}
    for values in product(*(choices[key] for key in swept)):
        cell = dict(zip(swept, values, strict=True))
        cells[_folder_name(cell)] = [f"{key}={text}" for key, text in (fixed | cell).items()]
        if len(cells) > MAX_CELLS:
            raise EsoptError(f"A sweep may have at most {MAX_CELLS:,} cells.")
    _refuse_if_none_can_run(list(cells.values()))
    train = [sys.executable, "-m", "esopt", "train"]
    commands = {name: [*train, *arguments, f"run_dir={root / name}"] for name, arguments in cells.items()}
    if launcher:
        log.info(f"Launching {len(cells)} cells. Each writes its output to a .log file in {root}")
        statuses = launcher.run({root / f"{name}.log": command for name, command in commands.items()}, root)
    else:
        statuses = list(_in_turn(commands))
    for name, status in zip(cells, statuses, strict=True):
        print(f"{'failed' if status else 'done':<7} {root / name}")
    return int(any(statuses))


def _in_turn(commands: dict[str, list[str]]) -> Iterator[int]:
    for number, (name, command) in enumerate(commands.items(), 1):
        log.info(f"Cell {number} of {len(commands)}: {name}")
        yield call(command)


def _choices(key: str, text: str) -> list[str]:
    if _is_one_text(key, text):
        return [text]
    parsed = parse_hydra(text)
    if key in TEXT_KEYS and key not in PROSE_KEYS and not text.startswith(("'", '"')):
        return text.split(",")
    if not (parsed and parsed.is_sweep_override()):
        return [text]
    if not parsed.is_discrete_sweep():
        raise EsoptError(f"{key}={text} must list its values, as a,b,c or range(0,3).")
    return [value for _, value in zip(range(MAX_CELLS + 1), parsed.sweep_string_iterator(), strict=False)]


def _is_one_text(key: str, text: str) -> bool:
    """Whether any commas belong to the value. The shell has removed the quotes that would have said so."""
    sweep = parsed.value() if (parsed := parse_hydra(text)) else None
    items = sweep.list if isinstance(sweep, ChoiceSweep) and sweep.simple_form else []
    if key in PROSE_KEYS:
        return not (items and all(isinstance(item, QuotedString | None) for item in items))
    if key in TEXT_KEYS:  # the folders of a sweep have commas in their names
        path = text.rpartition(":")[0] if key in CODE_KEYS else text
        return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111  (Path raises on a long list)
    has_bare_words = any(isinstance(item, str) for item in items)
    return key.startswith(OPEN_SECTIONS) and has_bare_words and bool(re.search(r"\s", QUOTED.sub("", text)))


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
