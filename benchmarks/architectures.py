"""python -m benchmarks.architectures: a generation on models that the packed engine does not describe."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import transformers

import esopt
from esopt.config import QUICKSTART_MODEL
from esopt.rollout import answer
from experiments.command import ROOT
from experiments.results import provenance

MEMBERS, EPISODES, PROMPT_TOKENS, REPLY_TOKENS, REPEATS = 16, 2, 48, 32, 3
GPT_2 = "openai-community/gpt2"


class OneAtATime(esopt.TransformersEngine):
    def obstacle_to_batching(self, member: esopt.Member) -> str:
        return "this is the baseline"


def load(name: str) -> Any:
    """SmolLM2 goes by the name of Ministral, which computes the same and has no description."""
    config = transformers.AutoConfig.from_pretrained(name)
    if config.model_type == "llama":
        settings = {key: value for key, value in config.to_dict().items() if key not in ("model_type", "architectures")}
        config = transformers.MinistralConfig(**settings, sliding_window=config.max_position_embeddings)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)  # no end token, so all do the same work
    return model.eval().requires_grad_(False)


def measure(name: str) -> list[dict[str, Any]]:
    model, tokenizer = load(name), transformers.AutoTokenizer.from_pretrained(name, eos_token=None)
    prompts = torch.randint(1000, 20_000, (MEMBERS * EPISODES, PROMPT_TOKENS), generator=torch.manual_seed(0))
    members = esopt.ES(esopt.ESConfig(population=MEMBERS), 1).ask()

    def generation(engine: esopt.Engine) -> Callable[[], None]:
        def play() -> None:
            size = min(engine.capacity(members[0]), MEMBERS)
            for first in range(0, MEMBERS, size):
                rows = enumerate(prompts[first * EPISODES : (first + size) * EPISODES].tolist())
                requests = [esopt.Request(row, row // EPISODES, prompt, REPLY_TOKENS, row) for row, prompt in rows]
                replies, _ = answer(
                    engine, members[first : first + size], requests, esopt.SamplingConfig(temperature=0)
                )
                assert all(len(reply.tokens) == REPLY_TOKENS for reply in replies)

        return play

    paths = {
        "generate": lambda: model.generate(
            prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=REPLY_TOKENS
        ),
        "general": generation(esopt.TransformersEngine(model, esopt.Chat(tokenizer))),
        "one_at_a_time": generation(OneAtATime(model, esopt.Chat(tokenizer))),
    }
    seconds: dict[str, list[float]] = {path: [] for path in paths}
    for path in [*paths, *["generate", "general"] * (REPEATS - 1)]:  # one at a time is slow, and gets one timing
        started = time.perf_counter()
        paths[path]()
        seconds[path].append(time.perf_counter() - started)
    sizes = {"members": MEMBERS, "episodes": EPISODES, "prompt_tokens": PROMPT_TOKENS, "reply_tokens": REPLY_TOKENS}
    labels = {"model": name, "architecture": model.config.model_type, "dtype": "float32", **sizes}
    return [
        labels | {"path": path, "seconds": round(median(times), 2), "timings": len(times)} | provenance("cpu")
        for path, times in seconds.items()
    ]


if __name__ == "__main__":
    rows = [*measure(GPT_2), *measure(QUICKSTART_MODEL)]
    esopt.write_rows(ROOT / "results/efficiency/architectures.csv", rows)
    print("\n".join(f"{row['architecture']:10} {row['path']:14} {row['seconds']:7.2f} s" for row in rows))
