"""A transformers model, seen through layers that serve many members at once. The model itself is left as it is."""

import copy
import math
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from esopt.engines.transformers import layers
from esopt.engines.transformers.batch import Batch, Chunk
from esopt.engines.transformers.cache import Cache
from esopt.engines.transformers.graphs import Graphs, filled
from esopt.engines.transformers.operations import tokens_run_fastest
from esopt.engines.transformers.population import Population
from esopt.es.update import Member
from esopt.es.weights import Weights

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3_5_text")
ATTENTION = "esopt_packed"


def obstacle_to_batching(config: Any) -> str | None:
    if config.model_type not in ARCHITECTURES:
        return f"the {config.model_type} architecture"
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "a model with sliding-window attention"
    if config.rope_parameters["rope_type"] in ("dynamic", "longrope"):
        return "a model whose rotary embedding changes with the length"
    return None


class Network:
    def __init__(self, model: Any, weights: Weights, stored_name: Callable[[str], str]) -> None:
        AttentionInterface.register(ATTENTION, layers.attention)
        self._kernels = weights.noise.kernels
        operations = import_module(f"{__package__}.{'kernels' if self._kernels else 'operations'}")
        self.population, self.cache = Population(weights, operations), Cache(model)
        # Tokens of one member from which forming its matrices costs less than applying its noise to each token.
        self.span_tokens = 1024 if model.device.type == "cuda" else 24
        self.low_rank_span_tokens = 2048 if model.device.type == "cuda" else math.inf
        self._current = layers.Pass(operations, self.population, self.cache)
        self.records_graphs, self._graphs = model.device.type == "cuda", Graphs()
        self._names = {id(tensor): stored_name(name) for name, tensor in model.named_parameters()}
        self._config = copy.deepcopy(model.config)
        self._config._attn_implementation = ATTENTION
        self._embedding = model.model.embed_tokens.weight
        self._rotary = model.model.rotary_emb
        self._last_mlp = model.model.layers[-1].mlp
        self._layers = [self._stand_in(layer) for layer in model.model.layers]
        self._norm, self._head = self._stand_in(model.model.norm), self._stand_in(model.lm_head)

    def load(self, members: Sequence[Member | None]) -> None:
        if self.population.load(members):
            self._graphs = Graphs()
        self.cache.clear()  # what it holds was computed under other weights

    @torch.no_grad()
    def logits(self, chunks: Sequence[Chunk], chosen: Tensor | None) -> Tensor:
        """Run the chunks and cache them. Returns [chunks, vocabulary], for the token that follows each."""
        if self.cache.tokens.allocate() | self.cache.states.allocate():
            self._graphs = Graphs()
        decoding = self._kernels and all(len(chunk.tokens) == 1 for chunk in chunks)
        span_tokens = self.low_rank_span_tokens if self.population.rank else self.span_tokens
        rows, span_tokens = (filled(chunks), math.inf) if decoding else (chunks, span_tokens)
        batch = Batch(rows, span_tokens, self.population.size, like=self._embedding)
        tokens = batch.tokens
        if chosen is not None:
            tokens = tokens.where(tokens >= 0, chosen[(~tokens).clamp(min=0)])
        hidden = self.population.lookup(self._names[id(self._embedding)], tokens, batch.owners)
        hidden = (hidden.T.contiguous().T if tokens_run_fastest(hidden) else hidden)[None]
        if decoding and self.records_graphs:
            hidden = self._graphs.run(self._through_layers, hidden, batch)
        else:
            hidden = self._through_layers(hidden, batch)
        self._current.owners = batch.last_owners
        return self._head(self._norm(hidden[:, batch.last_tokens]))[0, : len(chunks)]

    def _through_layers(self, hidden: Tensor, batch: Batch) -> Tensor:
        self._current.batch, self._current.owners = batch, batch.owners
        positions = batch.positions[None]
        if self._config.model_type == "qwen3_5_text":  # it has positions in time, height and width; for text, equal
            positions = positions.expand(3, 1, -1)
        rotation = self._rotary(hidden, positions)
        for layer in self._layers:
            hidden = layer(hidden, position_embeddings=rotation)
        return hidden

    def _stand_in(self, module: Any) -> nn.Module:
        kind = type(module).__name__
        if isinstance(module, nn.Linear):
            return layers.Linear(self._current, self._names[id(module.weight)], self._names.get(id(module.bias)))
        if "RMSNorm" in kind:
            offset = int(kind == "Qwen3_5RMSNorm")
            return layers.RMSNorm(self._current, self._names[id(module.weight)], self._config.rms_norm_eps, offset)
        if kind.endswith("MLP") and self._config.hidden_act == "silu" and module.up_proj.bias is None:
            gate, up, down = (self._names[id(p.weight)] for p in (module.gate_proj, module.up_proj, module.down_proj))
            return layers.GatedMLP(self._current, gate, up, down, is_last=module is self._last_mlp)
        shell = copy.copy(module)
        shell._modules = {name: self._stand_in(child) for name, child in module.named_children()}
        shell.training = False
        if kind.endswith("Attention"):
            shell.config, shell.current = self._config, self._current
        if kind.endswith("GatedDeltaNet"):
            return layers.GatedDeltaNet(self._current, shell, self._names[id(module.A_log)].removesuffix(".A_log"))
        return shell
