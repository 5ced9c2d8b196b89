"""A small model that plays 6x6 Sudoku passably, for the desk scale: supervised on a solver's moves, then on slips."""

import random
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from torch import Tensor
from torch.nn.functional import cross_entropy

from esopt import SudokuEnv

SIZE, MOST_BLANKS, BATCH = 6, 14, 32
SLIPS = 0.3  # the share of random digits in the second stage


class Recipe(NamedTuple):
    width: int
    layers: int
    steps: int
    slip_steps: int


def make(folder: Path, *sizes: int) -> list[dict[str, Any]]:
    """Save a model of the `Recipe` after each stage, as `no-slips` and `slips`."""
    recipe = Recipe(*sizes)
    torch.manual_seed(0)
    tokenizer, generator = _tokenizer(), random.Random("starting model")
    settings: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "hidden_size": recipe.width,
        "intermediate_size": 2 * recipe.width,
        "num_hidden_layers": recipe.layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
        "attention_bias": True,  # with which a head can attend by position alone
        "initializer_range": 0.05,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))
    for stage, steps, rate, slips in (
        ("no-slips", recipe.steps, 4e-3, 0.0),
        ("slips", recipe.slip_steps, 3e-4, SLIPS),
    ):
        optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.95), fused=True)
        schedule = transformers.get_wsd_schedule(optimizer, steps // 20, steps // 4, steps)
        for _ in range(steps):
            _loss(model, tokenizer, generator, slips).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        model.save_pretrained(folder / stage)
        tokenizer.save_pretrained(folder / stage)
    return [recipe._asdict() | {"parameters": model.num_parameters(), "seed": 0}]


def _tokenizer() -> Any:
    """Of the task's own prompt it keeps the current board and the list of blanks. A reply is two tokens: r2c5 3."""
    numbers = range(1, SIZE + 1)
    words = ["<end>", "<move>", ".", *map(str, numbers), *(f"r{r}" for r in numbers)]
    words += [f"r{r}c{c}" for r in numbers for c in numbers]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<end>"))
    backend.normalizer = normalizers.Replace(Regex(r"\A[\s\S]*Current board.*\n.*\n|Blank cells:|[-|,]+"), " ")
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template="{{ messages[-1].content }} <move>"
    )


def _loss(model: Any, tokenizer: Any, generator: random.Random, slips: float) -> Tensor:
    """Teaches to pick a cell with the fewest legal digits, and the solution's digit for whichever cell is picked."""
    count = generator.randint(1, MOST_BLANKS)
    prompts, easiest, digits = [], [], []
    for _ in range(BATCH):
        puzzle, solution = SudokuEnv.draw(generator, SIZE, count)
        prompts.append(SudokuEnv(puzzle).reset(0)[0])
        legal = [len(SudokuEnv.options(puzzle, *cell)) for cell in SudokuEnv.blanks(puzzle)]
        easiest.append([float(number == min(legal)) for number in legal])
        digits += [
            generator.randint(1, SIZE) if generator.random() < slips else solution[r][c]
            for r, c in SudokuEnv.blanks(puzzle)
        ]
    ids = torch.tensor(tokenizer.apply_chat_template(prompts, return_dict=False))
    length, cells = ids.shape[1], ids[:, -count - 1 : -1]
    # Every blank is appended as if it alone were the reply's first token, so one pass teaches all their digits.
    places = torch.arange(length + count)
    visible = (places <= places[:, None]) & ((places < length) | (places == places[:, None]))
    logits = model(
        torch.cat([ids, cells], 1),
        attention_mask=visible[None, None],
        position_ids=places.clamp(max=length)[None],
        logits_to_keep=count + 1,
    ).logits
    shares = torch.tensor(easiest)
    picking = -(logits[:, 0].log_softmax(-1).gather(1, cells) * shares / shares.sum(1, keepdim=True)).sum(1).mean()
    answers = torch.tensor(tokenizer.convert_tokens_to_ids(list(map(str, digits))))
    return picking + cross_entropy(logits[:, 1:].flatten(0, 1), answers)
