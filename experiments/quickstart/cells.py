"""The work of one cell: a whole command on the clock, or a run that is scored on validation problems."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import esopt
from experiments.command import ROOT
from experiments.grid import Row


def race(folder: Path, every: int, commit: str, *arguments: str) -> list[Row]:
    """Runs `esopt train` as a user would. Every `every`th generation is scored afterwards, off the clock."""
    shutil.rmtree(folder, ignore_errors=True)  # a run that resumes cannot be timed
    with tempfile.TemporaryDirectory() as release:
        if commit:
            files = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
            subprocess.run(["tar", "-x"], input=files, cwd=release, check=True)
        command, start = [sys.executable, "-m", "esopt", "train", *arguments, f"run_dir={folder}"], time.perf_counter()
        subprocess.run(command, cwd=release if commit else ROOT, check=True)
        seconds = time.perf_counter() - start
    rows, config = esopt.read_run(folder), esopt.configure(f"run_dir={folder}")
    if between := rows[every:-1:every] if every else []:
        with esopt.playing(config, 0) as (rollout, policy):
            for row in between:
                policy.advance(row["generation"])
                row |= _score(rollout, config)
    origin = json.loads((folder / "history.jsonl").read_text().partition("\n")[0])["origin"]
    shutil.rmtree(folder / "state", ignore_errors=True)  # GRPO's optimiser takes 1.6 GB
    rows[-1] |= {"command_seconds": round(seconds, 1), "drift": esopt.read_rows(folder / "eval.csv")[-1].get("drift")}
    return [row | {"dtype": origin["model"]["dtype"]} for row in rows]


def validate(folder: Path, *arguments: str) -> list[Row]:
    """One row. In a long run at a steady alpha, it also scores the mean of the last quarter of the iterates."""
    config = esopt.configure(*arguments, f"run_dir={folder}")
    summary, rows = esopt.train(config), esopt.read_run(folder)
    row = {
        "success_before": summary.before.success,
        "reward_before": summary.before.reward,
        "success": summary.after.success,
        "reward": summary.after.reward,
        "drift": summary.after.drift,
        "seconds": round(sum(float(row["seconds"]) for row in rows[1:]), 1),
    }
    if config.method == "es" and not config.es.alpha_decay and (tail := config.es.generations // 4) >= 10:
        with esopt.playing(config, config.es.generations - tail) as (rollout, policy):
            # The mean of the last n iterates holds the first of their updates whole, and 1/n of the last.
            history: Any = policy.history
            for index, record in enumerate(history.records[-tail:]):
                policy.engine.apply(replace(record.update, step_size=record.update.step_size * (1 - index / tail)))
            row["averaged_success"] = _score(rollout, config)["success"]
    for stored in ("state", "weights"):
        shutil.rmtree(folder / stored, ignore_errors=True)
    return [row]


def _score(rollout: esopt.Rollout, config: esopt.Config) -> Row:
    problems = rollout.task.held_out_problems(config.eval.split, config.eval.episodes)
    [episodes] = rollout.play([None], problems, esopt.derive_seed(config.seed, config.eval.split))
    return {name: sum(getattr(e, name) for e in episodes) / len(episodes) for name in ("success", "reward")}
