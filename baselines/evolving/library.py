"""Finds problems that are alike, by the cosine of their descriptions' embeddings."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from esopt import EsoptError, Problem, Rollout, derive_seed

from ..settings import EvolvingConfig

BATCH, MAX_TOKENS = 64, 512


class Library:
    """The problems of one split. A task's `describe(problem)` gives their text, and otherwise their opening does."""

    def __init__(self, rollout: Rollout, config: EvolvingConfig, split: str = "train") -> None:
        self.task, self.environments, self.config = rollout.task, rollout.environments, config
        seeds = self.task.seeds(split)
        self.problems = [Problem(split, s) for s in (seeds if self.task.data(split) else seeds[: config.pool])]
        if not self.problems:
            raise EsoptError(f"The task's split `{split}` has no problem to retrieve.")
        self._known: dict[str, Tensor] = {}
        texts = self._describe(self.problems)
        numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        self._vectors, self._text_of = self._embed(list(numbers)), torch.tensor([numbers[text] for text in texts])

    def nearest(self, problems: Sequence[Problem], count: int, seed: int, least: bool = False) -> list[list[Problem]]:
        """For each problem the `count` most or `least` alike, itself not excluded. Ties are broken at random."""
        found = []
        for problem, vector in zip(problems, self._embed(self._describe(problems)), strict=True):
            lots = torch.Generator().manual_seed(derive_seed(seed, *problem))
            order = torch.randperm(len(self.problems), generator=lots)
            cosines = (self._vectors @ vector)[self._text_of[order]]
            found.append([self.problems[i] for i in order[cosines.argsort(descending=not least, stable=True)[:count]]])
        return found

    def _describe(self, problems: Sequence[Problem]) -> list[str]:
        return list(map(getattr(self.task, "describe", self._opening), problems))

    def _opening(self, problem: Problem) -> str:
        session = self.environments.open(self.task.factory(problem), problem.seed)
        first = session.advance().result()
        self.environments.close(session)
        return latest(getattr(first, "observation", ""))  # where the reset failed, playing the problem will say so

    def _embed(self, texts: list[str]) -> Tensor:
        if new := [text for text in dict.fromkeys(texts) if text not in self._known]:
            self._known.update(zip(new, embed(new, self.config), strict=True))
        return torch.stack([self._known[text] for text in texts])


def latest(observation: str | list[dict[str, Any]]) -> str:
    """The message that awaits a reply."""
    if isinstance(observation, str):
        return observation
    return next((str(message.get("content")) for message in reversed(observation) if not message.get("prefix")), "")


@torch.no_grad()
def embed(texts: list[str], config: EvolvingConfig) -> Tensor:
    """[texts, width], of length 1. The embedder is let go afterwards, since training needs the memory."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(config.embedder, padding_side="right")
        model = transformers.AutoModel.from_pretrained(config.embedder, dtype="auto")
    except (OSError, ValueError) as error:
        raise EsoptError(f"Cannot load evolving.embedder={config.embedder}: {str(error).splitlines()[0]}") from error
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    vectors = []
    for start in range(0, len(texts), BATCH):
        limits: dict[str, Any] = {"truncation": True, "max_length": min(MAX_TOKENS, tokenizer.model_max_length)}
        inputs = tokenizer(texts[start : start + BATCH], padding=True, return_tensors="pt", **limits).to(model.device)
        hidden, mask = model(**inputs).last_hidden_state.float(), inputs["attention_mask"]
        last = hidden[range(len(mask)), mask.sum(1) - 1]
        vectors.append(last if config.pooling == "last" else (hidden * mask[..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(vectors)).cpu()
