"""Chooses each reply's next token."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from esopt.engines.drafts import Draft, Finisher
from esopt.engines.transformers.transfer import padded, upload
from esopt.seeds import derive_seed

BLOCK = 128  # of the vocabulary, in the search for the top k


class Sampler(Finisher):
    """A token depends on its logits, its request's seed and its position, and not on the rest of the batch."""

    def choose(self, drafts: Sequence[Draft], logits: Tensor) -> Tensor:
        """Each draft's next token. Filters come in transformers' order: penalties, temperature, top-k, top-p, min-p."""
        config = self.config
        logits = self._penalised(drafts, logits)
        if config.temperature == 0:
            return logits.argmax(-1)
        candidates = None
        if config.top_k or config.top_p < 1:
            logits, candidates = _highest(logits, min(config.top_k or logits.shape[-1], logits.shape[-1]))
        logits = logits.float().nan_to_num(-1e30, 1e30, -1e30)  # a member wrecked by its noise still gets to reply
        shares = ((logits - logits.amax(-1, keepdim=True)) / config.temperature).softmax(-1)
        if config.top_p < 1:
            shares = shares * (shares.cumsum(-1) - shares < config.top_p)
        if config.min_p:
            shares = shares * (shares >= config.min_p * shares.amax(-1, keepdim=True))
        cumulative = shares.cumsum(-1, dtype=torch.float64)
        draws = [[derive_seed(draft.request.seed, draft.reply_length) / 2**53] for draft in drafts]
        targets = upload(np.array(draws), logits.device) * cumulative[:, -1:]
        chosen = torch.searchsorted(cumulative, targets, right=True).clamp_(max=shares.shape[-1] - 1)
        return (chosen if candidates is None else candidates.gather(-1, chosen))[:, 0]

    def _penalised(self, drafts: Sequence[Draft], logits: Tensor) -> Tensor:
        """As in the paper, both penalties cover the tokens of the prompt as well as the reply."""
        repetition, presence = self.config.repetition_penalty, self.config.presence_penalty
        if repetition == 1 and presence == 0:
            return logits
        seen = padded([draft.tokens for draft in drafts], logits.device)
        scores = logits.gather(-1, seen).float()
        scores = torch.where(scores > 0, scores / repetition, scores * repetition) - presence
        return logits.float().scatter(-1, seen, scores)


def _highest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """logits.topk(count). The highest logits lie in the blocks with the highest maxima, which are quicker to find."""
    if logits.shape[1] % BLOCK or logits.shape[1] < 4 * BLOCK * count:
        return logits.topk(count)
    blocks = logits.unflatten(1, (-1, BLOCK))
    best = blocks.amax(-1).topk(count).indices
    values, places = blocks.take_along_dim(best[..., None], 1).flatten(1).topk(count)
    return values, best.gather(1, places // BLOCK) * BLOCK + places % BLOCK
