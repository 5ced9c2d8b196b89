"""From the protocol to cells, and the order in which they run."""

import traceback
from pathlib import Path

from esopt import EsoptError
from experiments.command import ROOT, Arguments, new_rehearsal_folder
from experiments.efficiency.protocol import SCALES
from experiments.grid import Row, gpus
from experiments.results import editing

Key = tuple[str, str]  # a workload and a contender


def fill(given: Arguments) -> None:
    """There is no `Grid`: a timing leaves nothing to resume, and is taken anew whenever it is asked for."""
    scale = given["scale"]
    chosen = cells = _cells(scale)
    for position, key in enumerate(("workloads", "contenders")):
        if given[key] != "all":
            wanted = given.among(key, dict.fromkeys(cell[position] for cell in cells))
            chosen = [cell for cell in chosen if cell[position] in wanted]
    if given.flag("plan"):
        from experiments.efficiency.plan import describe

        print(describe([(SCALES[scale][name], contender) for name, contender in chosen]))
        return
    _record(path := given.path("out") / f"{scale}.csv", scale, {})
    if scale == "paper" and not gpus():
        raise EsoptError(f"scale=paper needs a CUDA device. {path} lists its cells.")
    from experiments.efficiency.cells import measure

    failures = 0
    for name, contender in chosen:
        try:
            row = measure(scale, name, contender)
        except Exception:
            failures += 1
            print(f"{name}, {contender} failed:\n{traceback.format_exc()}")
            continue
        step = f", {row['step_ms']} ms a step" if "step_ms" in row else ""
        print(f"{name}, {contender}: {row['seconds']} s{step}, {row['peak_memory_bytes'] / 1e9:.2f} GB")
        _record(path, scale, {(name, contender): {"status": "measured"} | row})
    if failures:
        raise EsoptError(f"{failures} of {len(chosen)} cells failed.")
    if scale == "rehearsal":
        from experiments.rehearsal.stage import draw

        draw("efficiency", new_rehearsal_folder(ROOT / "runs/efficiency"), path, "paper.csv")


def _cells(scale: str) -> list[Key]:
    return [(name, contender) for name, workload in SCALES[scale].items() for contender in workload.contenders]


def _record(path: Path, scale: str, measured: dict[Key, Row]) -> None:
    """The table has a row for every cell, measured or not."""
    with editing(path) as table:
        rows: dict[Key, Row] = {cell: {"status": "not measured"} for cell in _cells(scale)}
        rows |= {(row["workload"], row["contender"]): row for row in table} | measured
        table[:] = [{"scale": scale, "workload": w, "contender": c} | row for (w, c), row in rows.items()]
