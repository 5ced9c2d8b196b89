"""A base model on disk: checking it before the weights load, and loading it."""

import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from esopt.config import BatchConfig, ModelConfig
from esopt.engines import model_files
from esopt.engines.chat import Chat
from esopt.engines.transformers import TransformersEngine
from esopt.errors import EsoptError
from esopt.es.memory import host_memory

MULTIMODAL_PREFIX = "model.language_model."


class Checkpoint:
    def __init__(self, config: ModelConfig, with_weights: bool = True) -> None:
        """Without `with_weights` none are downloaded, and the model cannot be loaded."""
        self.name = config.name
        if config.device == "cuda" and not torch.cuda.is_available():
            raise EsoptError("model.device is cuda, but torch finds no CUDA device.")
        self.device = torch.device("cuda" if config.device != "cpu" and torch.cuda.is_available() else "cpu")
        usual_dtype = "bfloat16" if self.device.type == "cuda" or cpu_multiplies_bfloat16() else "float32"
        self.dtype_name = usual_dtype if config.dtype == "auto" else config.dtype
        self.dtype: torch.dtype = getattr(torch, self.dtype_name)
        self.folder, self.revision = model_files.locate(config, with_weights)
        self.adapter: Path | None = None  # with one, `folder` is that of the model which it adapts
        self.weights_name, self.weights_revision = self.name, self.revision
        if base := model_files.base_of_adapter(self.folder):
            self.adapter, self.weights_name = self.folder, base.name
            try:
                self.folder, self.weights_revision = model_files.locate(base, with_weights)
            except EsoptError as error:
                raise EsoptError(f"{self.name} is an adapter for {base.name}, which is unavailable. {error}") from error
        self._refuse_quantised()
        adapter_has_tokenizer = self.adapter and (self.adapter / "tokenizer_config.json").exists()
        self._tokenizer_folder = self.adapter if adapter_has_tokenizer else self.folder
        self._template = config.chat_template
        self.has_own_tokenizer = bool(adapter_has_tokenizer or self._template)  # other than the one in `folder`
        self.config = self._read(transformers.AutoConfig, self.folder)
        if (self.folder / model_files.ADAPTER_CONFIG).exists() and transformers.utils.is_peft_available():
            raise EsoptError(
                f"{self.folder} holds both a model and an adapter, which may or may not be merged into it. Move the "
                "adapter's files to a folder of their own, and give that folder if the adapter is still to be added."
            )

    @cached_property
    def chat(self) -> Chat:
        tokenizer = self._read(transformers.AutoTokenizer, self._tokenizer_folder)
        if self._template:
            tokenizer.chat_template = _read_template(self._template)
        self._check_vocabulary(tokenizer)
        return Chat(tokenizer)

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """A hash of each thing besides the weights that decides what the model computes."""
        return model_files.fingerprints(self.folder)

    @property
    def description(self) -> dict[str, Any]:
        named = {"name": self.name, "revision": self.revision, "dtype": self.dtype_name}
        if self.adapter or self.has_own_tokenizer:  # the folder's files alone do not show that nothing has changed
            return named | {"files": self.fingerprints}
        return named | {"files": self.fingerprints, "stamp": model_files.weights_stamp(self.folder)}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The shape and dtype of each stored tensor, without its values."""
        found: dict[str, Tensor] = {}
        for path in model_files.weight_files(self.folder):
            if path.suffix != ".json":
                try:
                    found |= load_state_dict(path, map_location="meta")
                except SafetensorError as error:
                    raise EsoptError(f"{path} is damaged: {error}") from error
        return found

    def stored_name(self, name: str) -> str:
        """What the checkpoint calls a tensor of the loaded model, which is the text backbone of a multimodal one."""
        nested = MULTIMODAL_PREFIX + name.removeprefix("model.")
        return nested if nested in self.tensors else name

    def tensors_of(self, model: Any) -> dict[str, Tensor]:
        return {self.stored_name(name): tensor for name, tensor in model.named_parameters()}

    def engine(self, batch: BatchConfig, spill_dir: Path) -> TransformersEngine:
        engine = TransformersEngine(self.load(), self.chat, batch, self.stored_name, spill_dir)
        engine.base = self.description
        return engine

    def load(self) -> Any:
        return self.with_adapter(self.load_base()).to(self.device)

    def load_base(self) -> Any:
        """On the CPU, and without any adapter."""
        self._check_memory()
        transformers.utils.logging.disable_progress_bar()
        loader: Any = transformers.AutoModelForCausalLM
        model, report = loader.from_pretrained(
            self.folder, dtype=self.dtype, output_loading_info=True, ignore_mismatched_sizes=True
        )
        if report["mismatched_keys"]:
            name, stored, expected = min(report["mismatched_keys"])
            raise EsoptError(
                f"The weights of {self.name} do not fit its config.json: {name} has the shape {list(stored)}, "
                f"and the config asks for {list(expected)}."
            )
        if report["missing_keys"]:
            raise EsoptError(f"{self.name} lacks weights, such as {min(report['missing_keys'])}.")
        return model.eval().requires_grad_(False)

    def with_adapter(self, model: Any) -> Any:
        if not self.adapter:
            return model
        if not transformers.utils.is_peft_available():
            raise EsoptError(f"{self.name} is an adapter, and merging it needs PEFT: pip install peft")
        from peft import PeftModel

        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Found missing adapter keys")
                adapted = PeftModel.from_pretrained(model, self.adapter, torch_device="cpu")
            for name, tensor in adapted.named_parameters():
                if ".lora_" in name:  # so that the merged weights, which a history names, are the same on any processor
                    tensor.data = tensor.data.double()
            return adapted.merge_and_unload().eval().requires_grad_(False)
        except (AttributeError, KeyError, RuntimeError, SafetensorError, UserWarning, ValueError) as error:
            reason = " ".join(str(error).split())
            raise EsoptError(f"Cannot merge the adapter {self.name} into {self.weights_name}: {reason:.300}") from error

    def _read(self, loader: Any, folder: Path | None) -> Any:
        try:
            return loader.from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise EsoptError(f"Cannot read the model {self.name}: {str(error).splitlines()[0]}") from error

    def _refuse_quantised(self) -> None:
        settings = model_files.read_json(self.folder / "config.json")
        if any(part.get("quantization_config") for part in (settings, settings.get("text_config") or {})):
            source = settings.get("_name_or_path")
            original = source if source and source != self.weights_name else "the model that it was made from"
            raise EsoptError(f"{self.weights_name} is quantised, so its weights cannot be trained. Use {original}.")

    def _check_vocabulary(self, tokenizer: Any) -> None:
        """Added tokens that the template never writes may lack an embedding, as Gemma 3's image token does."""
        size = getattr(self.config.get_text_config(), "vocab_size", len(tokenizer))
        in_prompts = f"{tokenizer.chat_template} {tokenizer.eos_token}"
        added = [index for token, index in tokenizer.get_added_vocab().items() if token in in_prompts]
        if max([tokenizer.vocab_size - 1, *added]) >= size:
            raise EsoptError(
                f"The tokenizer of {self.name} has {len(tokenizer):,} tokens, but vocab_size in its config.json is "
                f"{size:,}. Use the model's own tokenizer, or resize its embeddings."
            )

    def _check_memory(self) -> None:
        size = sum(tensor.numel() for tensor in self.tensors.values()) * self.dtype.itemsize
        if size > (free := free_memory(self.device)):
            raise EsoptError(
                f"{self.name} needs {size / 1e9:.1f} GB in {self.dtype_name}, and the {self.device.type} has "
                f"{free / 1e9:.1f} GB free." + (" Try model.dtype=bfloat16." if self.dtype == torch.float32 else "")
            )


def _read_template(source: str) -> Any:
    """From a Jinja file, or from another model's tokenizer."""
    try:
        if (path := Path(source).expanduser()).is_file():
            template = path.read_text("utf-8-sig")
        elif path.suffix == ".jinja":
            raise EsoptError(f"model.chat_template: there is no file {source}.")
        else:
            template = transformers.AutoTokenizer.from_pretrained(path if path.is_dir() else source).chat_template
    except (OSError, ValueError) as error:
        raise EsoptError(f"model.chat_template: cannot read {source} ({str(error).splitlines()[0]})") from error
    if not template:
        raise EsoptError(f"model.chat_template: {source} has no chat template.")
    return template


def cpu_multiplies_bfloat16() -> bool:
    """Without these instructions, bfloat16 is slower than float32."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info()[0] if device.type == "cuda" else host_memory()[1]
