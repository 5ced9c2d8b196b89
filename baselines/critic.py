"""PPO's estimate of the reward that is still to come when a turn begins."""

import copy
from typing import Any

from torch import Tensor, nn

from .batches import MicroBatch


class Critic(nn.Module):
    """A copy of the base model's backbone with a new value head, which starts at zero."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.backbone = copy.deepcopy(model.base_model)
        self.head = nn.Linear(model.get_output_embeddings().in_features, 1, device=model.device)
        for tensor in self.head.parameters():
            nn.init.zeros_(tensor)
        self.eval().requires_grad_(False)

    def forward(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """The numbers of the batch's turns, and their values: read at the end of the prompt, blind to the reply."""
        hidden = self.backbone(input_ids=batch.tokens, attention_mask=batch.mask, use_cache=False).last_hidden_state
        last, turns = batch.states()
        return turns, self.head(hidden[last].float())[:, 0]
