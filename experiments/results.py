"""What the experiments share: their arguments, and CSVs whose rows say where they were measured."""

import csv
import os
import platform
import subprocess
import sys
from collections.abc import Collection, Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parents[1]


def arguments(**defaults: str) -> dict[str, str]:
    """The command line's key=value pairs, over the defaults."""
    given = dict(argument.partition("=")[::2] for argument in sys.argv[1:])
    if unknown := given.keys() - defaults.keys():
        listed = " ".join(f"{key}={value}" for key, value in defaults.items())
        raise SystemExit(f"There is no argument {min(unknown)}. The arguments and their defaults: {listed}")
    return defaults | given


def one_of(given: dict[str, str], key: str, known: Collection[str]) -> str:
    if given[key] not in known:
        raise SystemExit(f"{key} must be one of {', '.join(known)}.")
    return given[key]


def among(given: dict[str, str], key: str, known: Collection[str]) -> tuple[str, ...]:
    """The values of a list with commas, each once."""
    values = tuple(dict.fromkeys(given[key].split(",")))
    if set(values) - set(known):
        raise SystemExit(f"{key} must be among {', '.join(known)}.")
    return values


def provenance(device: str) -> dict[str, str]:
    describe = ["git", "describe", "--always", "--exclude=*"]
    changed = ["git", "status", "--porcelain", "--untracked-files=no", "--", "*.py"]
    commit, edits = (
        subprocess.run(c, cwd=ROOT, capture_output=True, text=True).stdout.strip() for c in (describe, changed)
    )
    packages = ("torch", "transformers", *(("triton", "fla-core") if device == "cuda" else ()))
    return {
        "hardware": torch.cuda.get_device_name() if device == "cuda" else f"{_processor()}, {os.cpu_count()} cores",
        "software": ", ".join(f"{name} {found.version}" for name in packages for found in distributions(name=name)),
        # A copy of the files without their history can be told which commit it is.
        "commit": (commit or os.environ.get("ESOPT_COMMIT", "unknown")) + ("+edits" if edits else ""),
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())


def read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines())) if path.exists() else []


def write_rows(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".part")
    with draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list({key: None for row in rows for key in row}), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    draft.replace(path)
