"""python -m experiments.quickstart [scale=desk|smoke] [seeds=0,1,2] [out=DIR]"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from experiments.results import ROOT, arguments, one_of, provenance, read_rows, write_rows

SCALES = {"desk": [], "smoke": ["es.generations=1", "es.population=2", "es.batch=1", "eval.episodes=2"]}


def main() -> None:
    given = arguments(scale="desk", seeds="0,1,2", out=str(ROOT / "results/quickstart"))
    scale = one_of(given, "scale", SCALES)
    origin, rows = provenance("cuda" if torch.cuda.is_available() else "cpu"), []
    for seed in given["seeds"].split(","):
        with tempfile.TemporaryDirectory() as run_dir:
            command = [sys.executable, "-m", "esopt", "train", f"seed={seed}", f"run_dir={run_dir}", *SCALES[scale]]
            start = time.perf_counter()
            subprocess.run(command, check=True)
            seconds = time.perf_counter() - start
            before, after = read_rows(Path(run_dir, "eval.csv"))
        row = {"scale": scale, "seed": seed, "episodes": after["episodes"], "seconds": round(seconds)}
        for metric in ("success", "reward"):
            row |= {
                f"{metric}_before": round(float(before[metric]), 4),
                f"{metric}_after": round(float(after[metric]), 4),
            }
        rows.append(row | origin)
        write_rows(Path(given["out"], f"{scale}.csv"), rows)


if __name__ == "__main__":
    main()
