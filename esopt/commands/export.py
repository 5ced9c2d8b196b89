"""Writes a generation as an ordinary model folder."""

import copy
import shutil
import tempfile
from pathlib import Path

from esopt.config import Config
from esopt.errors import EsoptError
from esopt.evaluation import as_config, choose
from esopt.loading import Policy


def export(run: Config | str | Path, out: str | Path, generation: int | str = "last") -> Path:
    """The base's own architecture, tokenizer and template, with the trained weights in the run's dtype."""
    config, out = as_config(run), Path(out).expanduser()
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise EsoptError(f"{out} exists already. Choose a new or empty folder for out.")
    history, number = choose(config, generation)
    policy = Policy(config, history)
    policy.advance(number)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        dir=out.parent, prefix=".export-"
    ) as scratch:  # so that `out` is never half a model
        draft = Path(scratch, "model")
        draft.mkdir()
        _write(policy, draft)
        draft.replace(out)
    return out


def _write(policy: Policy, folder: Path) -> None:
    from huggingface_hub import save_torch_state_dict
    from safetensors import safe_open

    from esopt.checkpoint import SIDE_FILES

    checkpoint, model = policy.checkpoint, policy.engine.model
    for pattern in SIDE_FILES:
        for file in checkpoint.folder.glob(pattern):
            if not file.name.endswith(".index.json"):
                shutil.copyfile(file, folder / file.name)
    if policy.skill:
        (folder / "skill.md").write_text(policy.skill, encoding="utf-8")
    tensors = {name: tensor.cpu() for name, tensor in policy.engine.weights.tensors.items()}
    if not tensors.keys() <= checkpoint.tensors.keys():  # transformers renamed or fused them, and can undo that
        model.save_pretrained(folder)
        return
    loaded = {checkpoint.stored_name(name) for name, _ in model.named_parameters(remove_duplicate=False)}
    for name, (path, _) in checkpoint.tensors.items():
        if name not in loaded:  # what training never saw, such as a vision tower
            with safe_open(path, "pt") as stored:
                tensors[name] = stored.get_tensor(name)
    save_torch_state_dict(tensors, folder)
    config = copy.deepcopy(checkpoint.config)
    config.dtype = config.get_text_config().dtype = checkpoint.dtype
    config.save_pretrained(folder)
