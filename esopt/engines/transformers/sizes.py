"""What a model's work takes in bytes and seconds, from its shape alone. The engine and `esopt plan` both go by this."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from esopt.engines.transformers.architectures import architecture_of
from esopt.engines.transformers.cache import Cache
from esopt.es.selection import holds_matrices, is_stack


class Rates(NamedTuple):
    flops: float  # a second, over a whole prefill
    bandwidth: float  # bytes a second
    layer_seconds: float  # that a layer adds to any pass, however small


H100 = Rates(425e12, 3e12, 80e-6)  # fitted to the prefill and the decode steps of results/efficiency/paper.csv


@dataclass(frozen=True)
class Sizes:
    parameters: int
    active: int  # the parameters of the layers that one token is multiplied by
    itemsize: int
    layers: int
    hidden: int
    vocabulary: int
    is_packed: bool
    token_bytes: int  # of a cached token's keys and values
    state_bytes: int  # of one recurrent state
    activation_bytes: int  # that a token takes at the peak of one layer's forward pass
    factor_bytes: int  # of one member's low-rank noise, for each rank

    @classmethod
    def of(cls, model: Any) -> "Sizes":
        """The model may be on the meta device."""
        config, itemsize = model.config.get_text_config(), model.dtype.itemsize
        hidden, layers, experts = (
            config.hidden_size,
            config.num_hidden_layers,
            getattr(config, "num_experts_per_tok", 0),
        )
        shapes = [tensor.shape for tensor in model.parameters()]
        in_layers = [shape for shape in shapes if config.vocab_size not in shape[:1]]
        active = sum(s[1:].numel() * experts if experts and is_stack(s) else s.numel() for s in in_layers)
        if is_packed := architecture_of(model.config) is not None:
            cache = Cache(model.get_decoder())
            token_bytes, state_bytes = cache.tokens.slot_bytes, cache.states.slot_bytes
        else:
            heads = getattr(config, "num_attention_heads", 1)
            key_width = hidden * (getattr(config, "num_key_value_heads", None) or heads) // heads
            token_bytes, state_bytes = 2 * layers * key_width * itemsize, 0
        # A layer's activations go with its width. Qwen3.5-4B takes 81 KB a token on an H100.
        activation_bytes = int(itemsize * (0.55 * active / (layers * hidden) + (6.4 + 2 * (experts or 0)) * hidden))
        factor_bytes = itemsize * sum(shape[:-1].numel() + shape[-1] for shape in shapes if holds_matrices(shape))
        counts = sum(shape.numel() for shape in shapes), active, itemsize, layers, hidden, config.vocab_size
        return cls(*counts, is_packed, token_bytes, state_bytes, activation_bytes, factor_bytes)

    @property
    def weight_bytes(self) -> int:
        return self.parameters * self.itemsize

    def token_seconds(self, rates: Rates) -> float:
        """Of a token in a prefill."""
        return 2 * self.active / rates.flops

    def step_seconds(self, rates: Rates, rows: float = 0, context: float = 0) -> float:
        """Of a decode step. Its products wait for the weights or for arithmetic, and each row reads its own cache."""
        arithmetic = rows * 2 * (self.active + self.hidden * self.vocabulary) / rates.flops
        cache = rows * (2 * self.state_bytes + context * self.token_bytes) / rates.bandwidth
        return max(self.weight_bytes / rates.bandwidth, arithmetic) + cache + self.layers * rates.layer_seconds
