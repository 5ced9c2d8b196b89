"""What the experiments share: their arguments, and CSVs whose rows say where they were measured."""

import csv
import fcntl
import os
import platform
import subprocess
import sys
from collections.abc import Collection, Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

import esopt
from analysis.rows import read_rows

ROOT = Path(__file__).parents[1]


def arguments(**defaults: str) -> dict[str, str]:
    """The command line's key=value pairs, over the defaults."""
    given, _ = _command_line()
    listed = "The arguments and their defaults:" + "".join(f"\n  {key}={value}" for key, value in defaults.items())
    if given.keys() & {"-h", "--help"}:
        print(f"{sys.modules['__main__'].__doc__}\n\n{listed}")
        raise SystemExit
    if unknown := given.keys() - defaults.keys():
        raise SystemExit(f"There is no argument {min(unknown)}. {listed}")
    return defaults | given


def launcher() -> esopt.Launcher | None:
    """The one that the command line names, as in hydra/launcher=submitit_slurm."""
    return _command_line()[1]


def _command_line() -> tuple[dict[str, str], esopt.Launcher | None]:
    given = dict(argument.partition("=")[::2] for argument in sys.argv[1:])
    try:
        return given, esopt.Launcher.take_from(given)
    except esopt.EsoptError as error:
        raise SystemExit(str(error)) from error


def need_gpu() -> None:
    """Launched cells run elsewhere, so then this machine needs none."""
    if not (launcher() or torch.cuda.is_available()):
        raise SystemExit("scale=paper needs a CUDA device.")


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


def numbers(given: dict[str, str], key: str, low: int, high: int) -> tuple[int, ...]:
    """The whole numbers of a list with commas, each once and in order."""
    values = given[key].split(",") if given[key] else []
    if not all(value.isdecimal() and low <= int(value) <= high for value in values):
        raise SystemExit(f"{key} must be whole numbers from {low} to {high}, with commas between them.")
    return tuple(sorted(set(map(int, values))))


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


def replace_rows(path: Path, labels: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    """The rows with these labels give way to the new. Other commands may be doing the same to this file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        # A spreadsheet may have turned 1 into 1.0, or back.
        wanted = {key: str(value).removesuffix(".0") for key, value in labels.items()}
        others = [row for row in read_rows(path) if wanted != {k: row.get(k, "").removesuffix(".0") for k in wanted}]
        write_rows(path, others + rows)
    finally:
        os.close(folder)


def write_rows(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".part")
    with draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list({key: None for row in rows for key in row}), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    draft.replace(path)
