"""Tiny random models under the papers' names, in the published files' layout and with their real chat templates."""

import json
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from experiments.command import ROOT
from experiments.planning.shapes import SHAPES

COMMIT, WORDS, WIDTH = "0" * 40, 2048, 64
SIZES = {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 131_072}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH}


class Family(NamedTuple):
    template: str  # among TRL's
    end_of_turn: str
    end_of_text: str
    start_of_text: str | None
    markers: tuple[str, ...]


_QWEN = Family("qwen2_5", "<|im_end|>", "<|endoftext|>", None, ("<|im_start|>",))
_HEADERS = ("<|start_header_id|>", "<|end_header_id|>")
_LLAMA = Family("llama3_1", "<|eot_id|>", "<|end_of_text|>", "<|begin_of_text|>", _HEADERS)
FAMILIES = {  # by the start of a model's name
    "Qwen/Qwen2.5-": _QWEN,
    "Qwen/Qwen3-": _QWEN._replace(template="qwen3"),
    "Qwen/Qwen3.5-": _QWEN._replace(template="qwen3_5_think"),
    "meta-llama/Llama-3.1-": _LLAMA,
    "meta-llama/Llama-3.2-": _LLAMA._replace(template="llama3_2"),
    "HuggingFaceTB/SmolLM2-": _QWEN._replace(template="smollm2"),
}


class StandInHub:
    """A folder that `HF_HUB_CACHE` can name, so that models load by name through the usual code."""

    def __init__(self, folder: Path) -> None:
        transformers.logging.disable_progress_bar()
        self.folder, self._words = folder, Tokenizer(models.BPE())
        self._words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self._words.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=WORDS, initial_alphabet=alphabet, show_progress=False)
        with_prompts = [*ROOT.glob("experiments/*/*.py"), *ROOT.glob("esopt/tasks/*.py")]
        self._words.train(sorted(map(str, with_prompts)), trainer)

    def add(self, name: str, like: str, replies: Sequence[str]) -> None:
        """A small version of the model `like`, which answers any prompt with one of `replies`, each as likely."""
        repository = self.folder / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs/main").write_text(COMMIT)
        folder, real = repository / "snapshots" / COMMIT, SHAPES[like]
        [family] = [family for start, family in FAMILIES.items() if like.startswith(start)]
        tokenizer = self._tokenizer(family, replies)
        tokenizer.save_pretrained(folder)
        ends = tokenizer.convert_tokens_to_ids([family.end_of_turn, family.end_of_text])
        sizes: dict[str, Any] = SIZES | {"vocab_size": len(tokenizer), "tie_word_embeddings": real.tie_word_embeddings}
        sizes |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": ends[1]}
        torch.manual_seed(0)
        model: Any
        if is_hybrid := real.model_type == "qwen3_5_text":
            tied = real.tie_word_embeddings
            config = transformers.Qwen3_5Config(
                text_config=sizes | HYBRID, vision_config=VISION, tie_word_embeddings=tied
            )
            model = transformers.Qwen3_5ForConditionalGeneration(config)
        else:
            model = transformers.AutoModelForCausalLM.from_config(type(real)(**sizes))
        _restrict_to(model, tokenizer.convert_tokens_to_ids(list(replies)), ends[0])
        model.to(torch.bfloat16)
        if is_hybrid:
            _save_as_qwen3_5(model, folder)
        else:
            model.generation_config.eos_token_id = ends
            model.save_pretrained(folder)

    def _tokenizer(self, family: Family, replies: Sequence[str]) -> Any:
        """Each reply is one token."""
        backend, start = Tokenizer.from_str(self._words.to_str()), family.start_of_text
        backend.add_special_tokens([family.end_of_turn, family.end_of_text, *filter(None, [start]), *family.markers])
        backend.add_tokens(["<think>", "</think>", *replies])
        if start:
            first = [(start, backend.token_to_id(start))]
            backend.post_processor = processors.TemplateProcessing(f"{start} $A", special_tokens=first)
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend,
            bos_token=start,
            eos_token=family.end_of_turn,
            pad_token=family.end_of_text,
            chat_template=distribution("trl").locate_file(f"trl/chat_templates/{family.template}.jinja").read_text(),
        )


@torch.no_grad()
def _restrict_to(model: Any, replies: list[int], end: int) -> None:
    """Random weights never earn a reward. So two coordinates say "this is other text" and "this is a reply".

    After other text the head scores it at about -24, and every reply near 0, where even a small sigma decides a greedy
    choice. After a reply the end token scores highest.
    """
    table = model.get_input_embeddings().weight
    table[:, :2] = torch.tensor([1.0, 0.0])
    table[replies] /= 10
    table[replies, :2] = torch.tensor([0.0, 1.0])
    table[end, 1] = 2.0
    model.get_output_embeddings().weight.copy_(table)
    model.get_decoder().norm.weight[:2] += torch.tensor([-3.0, 3.0]) - 1  # its gains are 1, however it stores them


def _save_as_qwen3_5(model: Any, folder: Path) -> None:
    """Its own names for shards, no generation config, some tensors in float32, and some that transformers ignores."""
    tensors = model.state_dict() | {"mtp.fc.weight": torch.zeros(WIDTH, 2 * WIDTH, dtype=torch.bfloat16)}
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    tensors |= {name: t.float() for name, t in tensors.items() if name.endswith(("A_log", "linear_attn.norm.weight"))}
    shards = {name: f"model.safetensors-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: t for name, t in tensors.items() if shards[name] == shard}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    model.config.architectures, model.config.text_config.dtype = [type(model).__name__], torch.bfloat16
    model.config.save_pretrained(folder)
