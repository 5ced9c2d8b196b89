"""A base model on disk: finding it, checking it before the weights load, loading it, and saving it trained."""

import copy
import math
import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import save_torch_state_dict
from safetensors import SafetensorError, safe_open

from esopt import model_files
from esopt.chat import Chat
from esopt.config import BatchConfig, ModelConfig
from esopt.engines.transformers import TransformersEngine
from esopt.errors import EsoptError
from esopt.memory import host_memory

MULTIMODAL_PREFIX = "model.language_model."
SIDE_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken")  # settings, tokenizer and template


class Checkpoint:
    def __init__(self, config: ModelConfig) -> None:
        self.name = config.name
        if config.device == "cuda" and not torch.cuda.is_available():
            raise EsoptError("model.device is cuda, but torch finds no CUDA device.")
        self.device = torch.device("cuda" if config.device != "cpu" and torch.cuda.is_available() else "cpu")
        usual_dtype = "bfloat16" if self.device.type == "cuda" else "float32"
        self.dtype_name = usual_dtype if config.dtype == "auto" else config.dtype
        self.dtype: torch.dtype = getattr(torch, self.dtype_name)
        self.folder, self.revision = model_files.locate(config)
        try:
            self.config = transformers.AutoConfig.from_pretrained(self.folder)
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
        except (OSError, ValueError) as error:
            raise EsoptError(f"Cannot read the model {self.name}: {str(error).splitlines()[0]}") from error
        if getattr(self.config, "quantization_config", None):
            raise EsoptError(f"{self.name} is quantised, so its weights cannot be trained. Use the full model.")
        if not tokenizer.chat_template:
            raise EsoptError(f"{self.name} has no chat template. Use an instruction-tuned model.")
        self.chat = Chat(tokenizer)

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """A hash of each thing besides the weights that decides what the model computes."""
        return model_files.fingerprints(self.folder)

    @cached_property
    def tensors(self) -> dict[str, tuple[Path, int]]:
        """The file and the element count of each stored tensor."""
        found: dict[str, tuple[Path, int]] = {}
        for path in sorted(self.folder.glob("model*.safetensors")):
            try:
                with safe_open(path, "pt") as file:
                    found |= {name: (path, math.prod(file.get_slice(name).get_shape())) for name in file.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise EsoptError(f"{path} is damaged: {error}") from error
        if not found:
            raise EsoptError(f"{self.name} has no model*.safetensors weights.")
        return found

    def stored_name(self, name: str) -> str:
        """What the checkpoint calls a tensor of the loaded model, which is the text backbone of a multimodal one."""
        nested = MULTIMODAL_PREFIX + name.removeprefix("model.")
        return nested if nested in self.tensors else name

    def engine(self, batch: BatchConfig, spill_dir: Path) -> TransformersEngine:
        return TransformersEngine(self.load(), self.chat, batch, self.stored_name, spill_dir)

    def load(self) -> Any:
        self._check_memory()
        transformers.utils.logging.disable_progress_bar()
        loader: Any = transformers.AutoModelForCausalLM
        model, report = loader.from_pretrained(self.folder, dtype=self.dtype, output_loading_info=True)
        if report["missing_keys"]:
            raise EsoptError(f"{self.name} lacks weights, such as {min(report['missing_keys'])}.")
        return model.to(self.device).eval().requires_grad_(False)

    def save(self, model: Any, folder: Path) -> None:
        """Write this checkpoint again, with the weights of `model`."""
        for pattern in SIDE_FILES:
            for file in self.folder.glob(pattern):
                if not file.name.endswith(".index.json"):
                    shutil.copyfile(file, folder / file.name)
        tensors = {self.stored_name(name): tensor.detach().cpu() for name, tensor in model.named_parameters()}
        if not tensors.keys() <= self.tensors.keys():  # transformers renamed or fused them, and can undo that
            model.save_pretrained(folder)
            return
        loaded = {self.stored_name(name) for name, _ in model.named_parameters(remove_duplicate=False)}
        for name, (path, _) in self.tensors.items():
            if name not in loaded:  # what training never saw, such as a vision tower
                with safe_open(path, "pt") as file:
                    tensors[name] = file.get_tensor(name)
        save_torch_state_dict(tensors, folder)
        config = copy.deepcopy(self.config)
        config.dtype = config.get_text_config().dtype = self.dtype
        config.save_pretrained(folder)

    def _check_memory(self) -> None:
        size = sum(count for _, count in self.tensors.values()) * self.dtype.itemsize
        if size > (free := free_memory(self.device)):
            raise EsoptError(
                f"{self.name} needs {size / 1e9:.1f} GB in {self.dtype_name}, and the {self.device.type} has "
                f"{free / 1e9:.1f} GB free." + (" Try model.dtype=bfloat16." if self.dtype == torch.float32 else "")
            )


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info()[0] if device.type == "cuda" else host_memory()[1]
