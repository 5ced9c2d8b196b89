"""python -m experiments.quickstart [scale=desk|smoke] [seeds=0,1,2] [out=DIR]"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from esopt import read_rows
from experiments.command import ROOT, Arguments, run
from experiments.grid import gpus
from experiments.results import provenance, replace_rows

SCALES = {"desk": [], "smoke": ["es.generations=1", "es.population=2", "es.batch=1", "eval.episodes=2"]}


def main() -> None:
    given = Arguments(scale="desk", seeds="0,1,2", out=str(ROOT / "results/quickstart"))
    scale, seeds = given.one_of("scale", SCALES), given.numbers("seeds")
    origin = provenance("cuda" if gpus() else "cpu")
    for seed in seeds:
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
        replace_rows(given.path("out") / f"{scale}.csv", {"seed": seed}, [row | origin])


if __name__ == "__main__":
    run(main)
