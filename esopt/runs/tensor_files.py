"""Named tensors in a run directory: safetensors files that carry their format's version."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from esopt.errors import EsoptError
from esopt.io import FORMAT, check_format


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """The file is on the disk when this returns."""
    try:
        save_file({name: t.detach().contiguous() for name, t in tensors.items()}, path, {"esopt_format": str(FORMAT)})
    except SafetensorError as error:
        raise EsoptError(f"Cannot write {path}: {error}. Make room, and the same command resumes the run.") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private, unlike the run's others
    with path.open("rb") as file:
        os.fsync(file.fileno())


@torch.no_grad()
def load_tensors(tensors: Mapping[str, Tensor], paths: Iterable[Path], what: str) -> None:
    """Fill each tensor in place, from whichever file has its name. `what` describes the files, for an error."""
    missing = set(tensors)
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                check_format(int((file.metadata() or {}).get("esopt_format", 0)), path)
                for name in missing & set(file.keys()):
                    tensors[name].copy_(file.get_tensor(name))
                    missing.remove(name)
        except (SafetensorError, RuntimeError) as error:
            raise EsoptError(f"{path} is damaged: {error}") from error
    if missing:
        raise EsoptError(f"Cannot load {what}: {min(missing)} is missing.")
