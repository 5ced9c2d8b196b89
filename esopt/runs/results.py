"""Run directories as rows: one for each generation, the same for an experiment's runs and for a user's."""

from pathlib import Path
from typing import Any

import yaml

from esopt.errors import EsoptError
from esopt.io import read_rows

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
        planned = next(value for key, value in settings.items() if key.split(".")[1:] == ["generations"])
        swept = {key: value for key, value in settings.items() if key in varied}
        setting = ", ".join(f"{key}={value}" for key, value in swept.items()) or "all runs"
        labels = {
            "setting": setting,
            "swept": swept,
            "seed": settings["seed"],
            "run": str(folder),
            "planned_generations": planned,
        }
        rows += [labels | row for row in read_run(folder)]
    return rows


def _by_generation(path: Path) -> dict[int, dict[str, str]]:
    rows = read_rows(path)
    if not all(row.get("generation", "").isdecimal() for row in rows):
        raise EsoptError(f"{path} needs whole numbers under `generation`. Delete it, and resume the run.")
    return {int(row["generation"]): row for row in rows}


def _settings(folder: Path) -> dict[str, Any]:
    def flattened(tree: dict[str, Any], prefix: str) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for key, value in tree.items():
            flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
        return flat

    return flattened(yaml.safe_load((folder / "config.yaml").read_bytes()), "")
