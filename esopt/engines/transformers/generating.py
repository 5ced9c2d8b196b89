"""Calls transformers' `generate`, and finds out what a model allows there."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, GenerationConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

PADDING = -1
SPARE_TOKENS = 64


class _RoomyLayer(DynamicLayer):
    """Writes new tokens into spare room, where transformers' own layer would copy all the earlier ones each time."""

    def __init__(self) -> None:
        super().__init__()
        self._buffers: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if not self._buffers or end > self._buffers[0].shape[-2]:
            joined = super().update(key_states, value_states, *args, **kwargs)
            self._buffers = [pad(states, (0, 0, 0, SPARE_TOKENS)) for states in joined]
        else:
            for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
                buffer[..., start:end, :] = states
        self.keys, self.values = (buffer[..., :end, :] for buffer in self._buffers)
        return self.keys, self.values


def generate(model: Any, tokens: Tensor, cache: DynamicCache | None = None, **options: Any) -> Any:
    """Greedily, from [rows, width] tokens that are padded on the left. The checkpoint's own defaults do not apply."""
    options |= {} if cache is None else {_cache_argument(model): cache}
    own_defaults, model.generation_config = model.generation_config, GenerationConfig(pad_token_id=0)
    try:
        mask = (tokens != PADDING).long()
        return model.generate(input_ids=tokens.clamp(min=0), attention_mask=mask, use_cache=True, **options)
    finally:
        model.generation_config = own_defaults


def whole_text_cache(model: Any) -> DynamicCache | None:
    """An empty cache that keeps every token, also in layers with a window. None if the model's is of another kind.

    A recurrent state, for one, cannot be cut back to an earlier token.
    """
    if not (_cache_argument(model) and model._supports_default_dynamic_cache()):
        return None
    cache = DynamicCache(config=model.config)
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers):
        return None
    cache.layers = [_RoomyLayer() for _ in cache.layers]
    return cache


def ignores_padding(model: Any) -> bool:
    """Nearly all models do. RWKV reads it, and decoders such as BART's count it in their positions."""

    def logits(padding: int) -> Tensor:
        tokens = torch.tensor([[PADDING] * padding + [11, 12, 13]], device=model.device)
        output = generate(model, tokens, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
        return output.logits[0] - output.logits[0].mean()

    plain, rounding = logits(0), 1e-3 if model.dtype == torch.float32 else 0.2
    return bool((logits(13) - plain).norm() <= rounding * plain.norm())


def _cache_argument(model: Any) -> str:
    """transformers renamed it after 5.17."""
    return next(
        (name for name in ("cache", "past_key_values") if name in inspect.signature(model.forward).parameters), ""
    )
