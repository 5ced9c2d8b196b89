"""Batches through transformers' own `generate`, for the models that the packed engine does not describe."""

from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from esopt.engines.chat import common_prefix_length
from esopt.engines.drafts import Draft
from esopt.engines.protocol import Reply, Request
from esopt.engines.transformers.architectures import rotary_changes_at
from esopt.engines.transformers.generating import PADDING, generate, whole_text_cache
from esopt.engines.transformers.limits import Limits
from esopt.engines.transformers.sampler import Sampler
from esopt.engines.transformers.sizes import Sizes


class KeptTurn(NamedTuple):
    tokens: "array[int]"
    layers: dict[int, tuple[Tensor, Tensor]]  # their keys and values, each [heads, tokens, d]

    @property
    def nbytes(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self.layers.values())

    def shared_with(self, draft: Draft) -> int:
        """How many tokens need not be computed again. The draft's last always is, for its logits."""
        return common_prefix_length(self.tokens, draft.tokens[:-1])


class PaddedDecoder:
    """`serving` gives each row its member, from their indices. By default the weights serve as they are."""

    def __init__(
        self,
        model: Any,
        sampler: Sampler,
        limits: Limits,
        sizes: Sizes,
        context: int,
        may_pad: bool,
        serving: Callable[[Sequence[int]], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.model, self.sampler, self.limits = model, sampler, limits
        self.computed_tokens = 0
        self._context, self._may_pad, self._serving = context, may_pad, serving
        self._waiting: list[Draft] = []
        self._kept: dict[int, KeptTurn] = {}  # by episode
        self._sizes = sizes
        self._reusable_length = rotary_changes_at(model.config) or context

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def submit(self, request: Request) -> None:
        self._waiting.append(Draft(request))

    def release(self, episode: int) -> None:
        self._kept.pop(episode, None)

    def step(self) -> list[Reply]:
        if not self._waiting:
            return []
        drafts, replies = self._next_batch(), dict[Draft, Reply]()
        try:
            with self._serving([draft.request.member for draft in drafts]):
                self._extend(drafts, replies)
        except torch.OutOfMemoryError:
            self.limits.shrink(len(drafts))
            self._kept.clear()
        self._waiting = [draft for draft in self._waiting if draft not in replies]
        return [replies[draft] for draft in drafts if draft in replies]

    def _next_batch(self) -> list[Draft]:
        """Every row is padded to the longest prompt and runs for the longest reply, so those must fit together."""
        width, prompt, reply = len(self._waiting[0].tokens), 0, 0
        drafts = [draft for draft in self._waiting if self._may_pad or len(draft.tokens) == width][: self.limits.rows]
        for taken, draft in enumerate(drafts):
            prompt, reply = max(prompt, len(draft.tokens)), max(reply, draft.request.max_tokens)
            row_bytes = (prompt + reply) * self._sizes.token_bytes + prompt * self._sizes.activation_bytes
            if taken and (taken + 1) * row_bytes > self.limits.cache_bytes:
                return drafts[:taken]
        return drafts

    def _extend(self, drafts: list[Draft], replies: dict[Draft, Reply]) -> None:
        """Until every draft has its reply, or the widest row fills the context. The rest go on in a later batch."""

        def force_our_tokens(_: Tensor, logits: Tensor) -> Tensor:
            live = [index for index, draft in enumerate(drafts) if draft not in replies]
            unfinished = [drafts[index] for index in live]
            for draft, token in zip(unfinished, self.sampler.choose(unfinished, logits[live]).tolist(), strict=True):
                if reply := self.sampler.extend(draft, token):
                    replies[draft] = reply
            forced = torch.zeros_like(logits)
            forced[range(len(drafts)), [draft.tokens[-1] for draft in drafts]] = 1
            return forced

        def finished(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.tensor([draft in replies for draft in drafts], device=tokens.device)

        width = max(len(draft.tokens) for draft in drafts)
        paddings = [width - len(draft.tokens) for draft in drafts]
        steps = min(max(draft.request.max_tokens - draft.reply_length for draft in drafts), self._context - width)
        cache = whole_text_cache(self.model) if width + steps <= self._reusable_length else None
        start = 0 if cache is None else self._fill(cache, drafts, paddings)
        rows = [[PADDING] * padding + draft.tokens.tolist() for draft, padding in zip(drafts, paddings, strict=True)]
        generate(
            self.model,
            torch.tensor(rows, device=self.model.device),
            cache,
            max_new_tokens=steps,
            logits_processor=[force_our_tokens],
            stopping_criteria=[finished],
        )
        for draft, padding in zip(drafts, paddings, strict=True):
            self.computed_tokens += len(draft.tokens) - 1 - max(start - padding, 0)
        if cache is not None:
            self._keep(cache, drafts, paddings)

    def _fill(self, cache: DynamicCache, drafts: list[Draft], paddings: list[int]) -> int:
        """Up to the first column that some row must compute, which it returns. A gap in a row would shift a window."""
        turns = [self._kept.pop(draft.request.episode, None) for draft in drafts]
        rows = list(zip(drafts, turns, paddings, strict=True))
        width = min(padding + (turn.shared_with(draft) if turn else 0) for draft, turn, padding in rows)
        sources = {row: (turn, padding) for row, (_, turn, padding) in enumerate(rows) if turn and padding < width}
        if not sources:
            return 0
        for layer, pair in next(iter(sources.values()))[0].layers.items():
            keys, values = (like.new_zeros(len(drafts), len(like), width, like.shape[2]) for like in pair)
            for row, (turn, padding) in sources.items():
                for batched, own in zip((keys, values), turn.layers[layer], strict=True):
                    batched[row, :, padding:] = own[:, : width - padding]
            cache.update(keys, values, layer)
        return width

    def _keep(self, cache: DynamicCache, drafts: list[Draft], paddings: list[int]) -> None:
        room = self.limits.cache_bytes // 2 - sum(turn.nbytes for turn in self._kept.values())
        every: list[Any] = cache.layers
        layers = {index: layer for index, layer in enumerate(every) if layer.get_seq_length()}
        for row, (draft, padding) in enumerate(zip(drafts, paddings, strict=True)):
            own = row, slice(None), slice(padding, padding + len(draft.tokens) - 1)
            turn = KeptTurn(
                draft.tokens[:-1], {i: (x.keys[own].clone(), x.values[own].clone()) for i, x in layers.items()}
            )
            if not layers or (room := room - turn.nbytes) < 0:
                break
            self._kept[draft.request.episode] = turn
