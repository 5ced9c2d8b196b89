"""python -m benchmarks.workers: one generation on one worker and on two, with an environment that waits."""

import tempfile
import time
from pathlib import Path

import esopt
from esopt import read_rows
from esopt.io import write_rows
from experiments.command import ROOT
from experiments.results import provenance

STEP_SECONDS = 3
SETTINGS = (
    "task=gym",
    "task.env=experiments.efficiency.scripts:SlowEnv",
    f"task.args.seconds={STEP_SECONDS}",
    "task.eval_args.seconds=0",
    "task.slow=true",
    "task.processes=4",  # of each worker, as are the rows
    "batch.rows=4",
    "es.population=8",
    "es.batch=2",
    "es.generations=1",
    "sampling.max_tokens=4",
    "eval.episodes=8",  # enough to have started every process before the generation
    "model.device=cpu",
)


def measure(workers: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        config, started = esopt.configure(*SETTINGS, f"workers={workers}", f"run_dir={folder}/run"), time.monotonic()
        esopt.train(config)
        [row] = read_rows(Path(folder, "run/train.csv"))
    return {
        "workers": workers,
        "model": config.model.name,
        "step_seconds": STEP_SECONDS,
        **{key: row[key] for key in ("episodes", "turns", "reward_mean", "seconds", "peak_memory_bytes")},
        "whole_run_seconds": round(time.monotonic() - started, 1),
        "seed": config.seed,
        **provenance("cpu"),
    }


if __name__ == "__main__":
    rows = [measure(1), measure(2)]
    write_rows(ROOT / "results/efficiency/workers.csv", rows)
    one, two = (float(str(row["seconds"])) for row in rows)
    print(f"One worker: {one:.1f} s. Two: {two:.1f} s, or {one / two:.2f} times as fast.")
