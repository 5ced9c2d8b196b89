"""A focused run's whole change to the model, as a LoRA adapter in PEFT's format.

A member's noise on a matrix is left^T signs B, with the run's one basis B. So the change is (sum of left^T signs) B.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad

from esopt.engines.checkpoint import Checkpoint
from esopt.engines.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from esopt.es.noise import CPU, factors
from esopt.es.selection import select
from esopt.es.update import Focus, Update


def write_adapter(checkpoint: Checkpoint, model: Any, focus: Focus, updates: Sequence[Update], folder: Path) -> None:
    """`model` is read only for its tensors' names and shapes."""
    loaded = {checkpoint.stored_name(name): name.removesuffix(".weight") for name, _ in model.named_parameters()}
    shapes = {checkpoint.stored_name(name): tensor.shape for name, tensor in model.named_parameters()}
    pairs = {
        loaded[name]: (torch.tensor(focus.bases[name]), outputs)
        for name, outputs in _outputs(focus, updates, shapes).items()
    }
    save_adapter(pairs, folder, base_model_name_or_path=checkpoint.name, revision=checkpoint.revision)


def save_adapter(pairs: dict[str, tuple[Tensor, Tensor]], folder: Path, **settings: object) -> None:
    """Each module's weight is to gain B @ A, for its pair of A [rank, columns] and B [rows, rank]."""
    rank, tensors = max(len(a) for a, _ in pairs.values()), {}
    for module, (a, b) in pairs.items():
        tensors[f"base_model.model.{module}.lora_A.weight"] = pad(a, (0, 0, 0, rank - len(a))).contiguous()
        tensors[f"base_model.model.{module}.lora_B.weight"] = pad(b, (0, rank - len(a))).contiguous()
    save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    settings |= {"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": sorted(pairs)}
    settings |= {"r": rank, "lora_alpha": rank}  # equal, so that PEFT scales by 1
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2), encoding="utf-8")


def _outputs(focus: Focus, updates: Sequence[Update], shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
    """For each matrix, what its directions write: [rows, directions]."""
    outputs = {name: torch.zeros(shapes[name][0], len(basis)) for name, basis in focus.bases.items()}
    for update in updates:
        for total in outputs.values():
            total *= 1 - (update.anchor or 0)
        for part in update.sums:
            members = [member for member, _ in part.terms]
            steps = torch.tensor(part.coefficients)[:, None, None] * (update.step_size / part.rank**0.5)
            for name in outputs.keys() & select(part.parameters, shapes):
                left, signs = factors(members, name, shapes[name], CPU, focused=False)
                outputs[name].addmm_((left * steps).flatten(0, 1).T, signs.flatten(0, 1))
    return outputs
