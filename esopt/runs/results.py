"""Run directories as rows: one for each generation, the same for an experiment's runs and for a user's."""

from pathlib import Path
from typing import Any

import yaml

from esopt.config import EvalConfig
from esopt.config.stored import flattened
from esopt.errors import EsoptError
from esopt.io import read_rows
from esopt.runs.stopping import reason_to_stop

MEASURED = ("episodes", "prompt_tokens", "generated_tokens", "flops", "seconds", "peak_memory_bytes")


def read_run(folder: Path) -> list[dict[str, Any]]:
    """`success` and `reward` are held-out scores, blank where the generation was not evaluated."""
    split = _settings(folder).get("eval.split", "eval")
    trained, scored = (_by_generation(folder / f"{name}.csv") for name in ("train", split))
    rows = []
    for generation in sorted(trained.keys() | scored.keys()):
        train, score = trained.get(generation, {}), scored.get(generation, {})
        rows.append(
            {
                "generation": generation,
                **{name: score.get(name, "") for name in ("success", "reward")},
                "train_success": train.get("success_mean", ""),
                "turns_per_episode": round(int(train["turns"]) / int(train["episodes"]), 3) if train else "",
                **{name: train.get(name, "") for name in MEASURED},
            }
        )
    return rows


def read_sweep(root: Path) -> list[dict[str, Any]]:
    """Every run under `root`. `setting` names the values in which runs differ, their seeds aside.

    `swept` has the same values by key.
    """
    runs = {path.parent: _settings(path.parent) for path in sorted(root.rglob("config.yaml"))}
    runs = {folder: settings for folder, settings in runs.items() if (folder / "history.jsonl").exists()}
    varied = {
        key
        for settings in runs.values()
        for key, value in settings.items()
        if key not in ("seed", "format") and any(other.get(key, value) != value for other in runs.values())
    }
    rows = []
    for folder, settings in runs.items():
        swept = {key: value for key, value in settings.items() if key in varied}
        setting = ", ".join(f"{key}={value}" for key, value in swept.items()) or "all runs"
        labels = {
            "setting": setting,
            "swept": swept,
            "seed": settings["seed"],
            "run": str(folder),
            "planned_generations": _planned(folder, settings),
        }
        rows += [labels | row for row in read_run(folder)]
    return rows


def _planned(folder: Path, settings: dict[str, Any]) -> int:
    """A run that has stopped early is complete."""
    config = EvalConfig(**{key[5:]: value for key, value in settings.items() if key.startswith("eval.")})
    if config.patience or config.stop_after_hours:
        trained, validated = (_by_generation(folder / f"{name}.csv") for name in ("train", "validation"))
        seconds = [float(row["seconds"]) for row in trained.values()]
        if reason_to_stop(config, seconds, {number: float(row["reward"]) for number, row in validated.items()}):
            return len(trained)
    return next(value for key, value in settings.items() if key.split(".")[1:] == ["generations"])


def _by_generation(path: Path) -> dict[int, dict[str, str]]:
    rows = read_rows(path)
    if not all(row.get("generation", "").isdecimal() for row in rows):
        raise EsoptError(f"{path} needs whole numbers under `generation`. Delete it, and resume the run.")
    return {int(row["generation"]): row for row in rows}


def _settings(folder: Path) -> dict[str, Any]:
    return dict(flattened(yaml.safe_load((folder / "config.yaml").read_bytes())))
