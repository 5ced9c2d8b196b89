"""python -m experiments.efficiency [scale=desk|smoke|paper] [workloads=a,b] [contenders=a,b] [out=DIR]"""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from experiments.efficiency.measure import measure
from experiments.efficiency.workloads import SCALES
from experiments.results import ROOT, arguments, read_rows, write_rows


def main() -> None:
    given = arguments(scale="desk", workloads="all", contenders="all", out=str(ROOT / "results/efficiency"))
    if (scale := given["scale"]) not in SCALES:
        raise SystemExit(f"scale must be one of {', '.join(SCALES)}.")
    cells = [(name, contender) for name, workload in SCALES[scale].items() for contender in workload.contenders]
    chosen = cells
    for position, key in enumerate(("workloads", "contenders")):
        known, wanted = dict.fromkeys(cell[position] for cell in cells), given[key].split(",")
        if wanted != ["all"]:
            if set(wanted) - known.keys():
                raise SystemExit(f"{key} must be among {', '.join(known)}.")
            chosen = [cell for cell in chosen if cell[position] in wanted]

    path = Path(given["out"], f"{scale}.csv")
    rows: dict[tuple[str, str], dict[str, Any]] = {cell: {"status": "not measured"} for cell in cells}
    rows |= {cell: row for row in read_rows(path) if (cell := (row["workload"], row["contender"])) in rows}

    def save() -> None:
        write_rows(path, [{"scale": scale, "workload": w, "contender": c} | row for (w, c), row in rows.items()])

    save()
    if scale == "paper" and not torch.cuda.is_available():
        raise SystemExit(f"scale=paper needs a CUDA device. {path} lists its cells.")
    failures = 0
    for name, contender in chosen:
        # A fresh process, so that one cell's memory is not counted in the next.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            try:
                row = pool.submit(measure, scale, name, contender).result()
                rows[name, contender] = {"status": "measured"} | row
                print(f"{name}, {contender}: {row['seconds']} s, {row['peak_memory_bytes'] / 1e9:.2f} GB")
            except Exception as error:
                failures += 1
                print(f"{name}, {contender} failed: {error!r}")
        save()
    raise SystemExit(int(failures > 0))


if __name__ == "__main__":
    main()
