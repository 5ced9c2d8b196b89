"""Writes a base model's folder again with trained weights. Names, shards and all other files stay the base's."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from esopt.engines.checkpoint import Checkpoint
from esopt.engines.model_files import read_json, side_files, weight_files
from esopt.errors import EsoptError

DTYPE_KEYS = ("dtype", "torch_dtype")  # the second is the name that older versions of transformers write


def most_bytes(base: Checkpoint) -> int:
    """The room that `write_model` may need."""
    weights = sum(tensor.numel() * max(tensor.itemsize, base.dtype.itemsize) for tensor in base.tensors.values())
    return weights + sum(path.stat().st_size for path in side_files(base.folder))


def write_model(base: Checkpoint, model: Any, folder: Path) -> None:
    """`model` is what `base.load()` gave, and is moved to the CPU. `folder` is new."""
    trained, files = _by_stored_name(base, model.cpu()), weight_files(base.folder)
    growth, mode = 0, folder.stat().st_mode
    for source in [*side_files(base.folder), *files]:
        target = folder / source.relative_to(base.folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.suffix == ".safetensors":
            growth += _write_shard(source, target, trained)
        else:
            shutil.copyfile(source, target)
        # As for any new file of the user's: safetensors makes its files private, and the base may be read-only.
        target.chmod(mode & (0o777 if source.stat().st_mode & 0o100 else 0o666))
    if growth and files[0].suffix == ".json":
        _add_to_total_size(folder / files[0].relative_to(base.folder), growth)
    _declare_dtype(folder / "config.json", base, model)
    if base.has_own_tokenizer:
        base.chat.tokenizer.save_pretrained(folder)


def _by_stored_name(base: Checkpoint, model: Any) -> dict[str, Tensor]:
    """Undoes what loading did: renaming, fusing experts, and adding or removing the backbone's prefix."""
    prefix = f"{model.base_model_prefix}."
    tensors = revert_weight_conversion(model, dict(model.named_parameters(remove_duplicate=False)))
    placed: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        spellings = (name, name.removeprefix(prefix), prefix + name)
        placed |= {spelling: tensor for spelling in spellings if spelling in base.tensors}
    written = {tensor.data_ptr() for tensor in placed.values()}  # a tied tensor needs only one of its names
    if lost := [name for name, tensor in tensors.items() if tensor.data_ptr() not in written]:
        raise EsoptError(f"Cannot export {base.name}: its files have no tensor that corresponds to {lost[0]}.")
    return placed


def _write_shard(source: Path, target: Path, trained: dict[str, Tensor]) -> int:
    """Returns the bytes by which its tensors have grown."""
    tensors, growth = {}, 0
    with safe_open(source, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            stored = file.get_tensor(name)
            # What training never loads, such as a vision tower, stays as it is.
            tensors[name] = _updated(stored, trained[name].detach()) if name in trained else stored
            growth += tensors[name].nbytes - stored.nbytes
        save_file(tensors, target, file.metadata())
    return growth


def _updated(stored: Tensor, trained: Tensor) -> Tensor:
    """A new tensor that loads as `trained`. It keeps the stored dtype if that can hold the trained values.

    Loading may have rounded the stored values, so those that training has not moved are taken from the file.
    """
    if stored.dtype != trained.dtype:
        moved = _bits(trained) != _bits(stored.to(trained.dtype))
        merged = torch.where(moved, trained.to(stored.dtype), stored).contiguous()
        if torch.equal(_bits(merged.to(trained.dtype)), _bits(trained)):
            return merged
    return trained.clone(memory_format=torch.contiguous_format)  # safetensors refuses tensors that share memory


def _bits(tensor: Tensor) -> Tensor:
    """For comparisons in which -0 differs from 0, and NaN equals itself."""
    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))


def _add_to_total_size(path: Path, growth: int) -> None:
    index = read_json(path)
    if "total_size" in index.get("metadata", {}):
        index["metadata"]["total_size"] += growth
        path.write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _declare_dtype(path: Path, base: Checkpoint, model: Any) -> None:
    """Make the run's dtype the one that the model loads in. The text is edited, so that all else stays as it is."""
    config = read_json(path)
    declared = {part[key] for part in (config, config.get("text_config") or {}) for key in DTYPE_KEYS if part.get(key)}
    if declared:
        setting = rf'("(?:{"|".join(DTYPE_KEYS)})"\s*:\s*")(?:{"|".join(map(re.escape, declared))})"'
        path.write_bytes(re.sub(setting.encode(), rf'\g<1>{base.dtype_name}"'.encode(), path.read_bytes()))
    # A text backbone reads only its own section. Where that names no dtype, it loads in that of the stored tensors.
    config = read_json(path)
    section = config if type(model.config) is type(base.config) else config.get("text_config", config)
    if not any(map(section.get, DTYPE_KEYS)) and max(base.tensors.values(), key=Tensor.numel).dtype != base.dtype:
        section["dtype" if "dtype" in config else "torch_dtype"] = base.dtype_name  # all versions read the latter
        path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
