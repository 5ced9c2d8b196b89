"""For models that `Network` does not cover: batches through transformers' `generate`, on the weights as they are."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from esopt.engines.drafts import Draft
from esopt.engines.protocol import Reply, Request
from esopt.engines.transformers.sampler import Sampler
from esopt.engines.transformers.scheduler import Limits


class PlainDecoder:
    def __init__(self, model: Any, sampler: Sampler, limits: Limits, context: int) -> None:
        self.model, self.sampler, self.limits = model, sampler, limits
        self.computed_tokens = 0
        self._waiting: list[Request] = []
        config = model.config.get_text_config()
        self._token_bytes = 2 * config.num_hidden_layers * config.hidden_size * model.dtype.itemsize  # an estimate
        self._context = context

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def release(self, episode: int) -> None:
        """Nothing is kept between turns."""

    def step(self) -> list[Reply]:
        if not self._waiting:
            return []
        requests = self._waiting[: self._batch_size()]
        try:
            replies = self._generate([Draft(request) for request in requests])
        except torch.OutOfMemoryError:
            self.limits.shrink(len(requests))
            return []
        del self._waiting[: len(requests)]
        self.computed_tokens += sum(len(r.prompt) for r in requests) + sum(len(r.tokens) - 1 for r in replies)
        return replies

    def _batch_size(self) -> int:
        """Every row is padded to the longest prompt and runs for the longest reply, so those must fit together."""
        prompt = reply = 0
        for taken, request in enumerate(self._waiting[: self.limits.rows]):
            prompt, reply = max(prompt, len(request.prompt)), max(reply, request.max_tokens)
            size = (taken + 1) * (prompt + reply) * self._token_bytes
            if taken and (size > self.limits.cache_bytes or prompt + reply > self._context):
                return taken
        return self.limits.rows

    def _generate(self, drafts: list[Draft]) -> list[Reply]:
        replies: dict[Draft, Reply | None] = dict.fromkeys(drafts)

        def force_our_tokens(_: Tensor, logits: Tensor) -> Tensor:
            live = [index for index, draft in enumerate(drafts) if not replies[draft]]
            unfinished = [drafts[index] for index in live]
            for draft, token in zip(unfinished, self.sampler.choose(unfinished, logits[live]).tolist(), strict=True):
                replies[draft] = self.sampler.extend(draft, token)
            forced = torch.zeros_like(logits)
            forced[range(len(drafts)), [draft.tokens[-1] for draft in drafts]] = 1
            return forced

        def finished(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.tensor([bool(reply) for reply in replies.values()], device=tokens.device)

        width = max(len(draft.tokens) for draft in drafts)
        tokens = torch.tensor(
            [[-1] * (width - len(d.tokens)) + list(d.tokens) for d in drafts], device=self.model.device
        )
        # The checkpoint's own sampling defaults must not act before ours.
        own_defaults, self.model.generation_config = self.model.generation_config, GenerationConfig(pad_token_id=0)
        try:
            self.model.generate(
                input_ids=tokens.clamp(min=0),
                attention_mask=(tokens >= 0).long(),
                max_new_tokens=max(draft.request.max_tokens for draft in drafts),
                logits_processor=[force_our_tokens],
                stopping_criteria=[finished],
            )
        finally:
            self.model.generation_config = own_defaults
        return [reply for reply in replies.values() if reply]
