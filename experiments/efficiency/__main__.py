"""python -m experiments.efficiency [scale=desk|smoke|paper] [workloads=a,b] [contenders=a,b] [out=DIR]"""

import traceback
from pathlib import Path
from typing import Any

import torch

from experiments.efficiency.measure import measure
from experiments.efficiency.workloads import SCALES
from experiments.results import ROOT, among, arguments, launcher, one_of, read_rows, write_rows


def main() -> None:
    given = arguments(scale="desk", workloads="all", contenders="all", out=str(ROOT / "results/efficiency"))
    if launcher():
        raise SystemExit("The contenders are timed side by side on one machine, so there is nothing to launch.")
    scale = one_of(given, "scale", SCALES)
    cells = [(name, contender) for name, workload in SCALES[scale].items() for contender in workload.contenders]
    chosen = cells
    for position, key in enumerate(("workloads", "contenders")):
        if given[key] != "all":
            wanted = among(given, key, dict.fromkeys(cell[position] for cell in cells))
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
        try:
            row = measure(scale, name, contender)
            rows[name, contender] = {"status": "measured"} | row
            step = f", {row['step_ms']} ms a step" if "step_ms" in row else ""
            print(f"{name}, {contender}: {row['seconds']} s{step}, {row['peak_memory_bytes'] / 1e9:.2f} GB")
        except Exception:
            failures += 1
            print(f"{name}, {contender} failed:\n{traceback.format_exc()}")
        save()
    raise SystemExit(int(failures > 0))


if __name__ == "__main__":
    main()
