"""Result CSVs, whose rows say where they were measured."""

import fcntl
import os
import platform
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from esopt import read_rows, write_rows
from experiments.command import ROOT


def provenance(device: str) -> dict[str, str]:
    import torch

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
    """The rows with these labels give way to the new."""
    # A spreadsheet may have turned 1 into 1.0, or back.
    wanted = {key: str(value).removesuffix(".0") for key, value in labels.items()}
    with editing(path) as table:
        table[:] = [row for row in table if wanted != {k: row.get(k, "").removesuffix(".0") for k in wanted}] + rows


@contextmanager
def editing(path: Path) -> Iterator[list[dict[str, Any]]]:
    """The file's rows, which are written back at the end. Other commands wait meanwhile."""
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield (table := read_rows(path))
        write_rows(path, table)
    finally:
        os.close(folder)
