"""A transformers model, seen through layers that serve many members at once. The model itself is left as it is."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from esopt.engines.transformers import layers
from esopt.engines.transformers.architectures import Architecture
from esopt.engines.transformers.batch import Batch, Chunk
from esopt.engines.transformers.cache import Cache
from esopt.engines.transformers.experts import are_plain_experts, experts_forward
from esopt.engines.transformers.graphs import Graphs, filled
from esopt.engines.transformers.operations import tokens_run_fastest
from esopt.engines.transformers.perturbed import Perturbed
from esopt.engines.transformers.population import Population
from esopt.es.update import Member
from esopt.es.weights import Weights

ATTENTION = "esopt_packed"


class PackedNetwork:
    """`names` gives each parameter's stored name by its id."""

    def __init__(self, model: Any, architecture: Architecture, weights: Weights, names: dict[int, str]) -> None:
        AttentionInterface.register(ATTENTION, layers.attention)
        backbone = self._backbone = model.get_decoder()
        self._architecture, self._names, self._kernels = architecture, names, weights.noise.kernels
        self.reachable = {names[id(tensor)] for part in (backbone, model.lm_head) for tensor in part.parameters()}
        self.population, self.cache = Population(weights), Cache(backbone)
        # Tokens of one member from which forming its matrices costs less than applying its noise to each token.
        self.span_tokens = 1024 if model.device.type == "cuda" else 24
        self.low_rank_span_tokens = 2048 if model.device.type == "cuda" else math.inf
        self._current = layers.Pass(self.population.operations, self.population, self.cache)
        # On most GPUs the product with a stack of experts waits for the host, which a graph cannot record.
        self.records_graphs = model.device.type == "cuda" and not any(map(are_plain_experts, backbone.modules()))
        self._graphs = Graphs()
        self._model_config, self._config = model.config, copy.deepcopy(backbone.config)
        self._config._attn_implementation = ATTENTION
        self._embedding = backbone.embed_tokens.weight
        self._layers = [self._stand_in(layer) for layer in backbone.layers]
        self._norm, self._head = self._stand_in(backbone.norm), self._stand_in(model.lm_head)

    def load(self, members: Sequence[Member | None], matrices_in_place: bool) -> None:
        if self.population.load(members, matrices_in_place):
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
        if scale := self._architecture.embedding_scale:
            hidden *= torch.as_tensor(scale(self._backbone), dtype=hidden.dtype)
        hidden = (hidden.T.contiguous().T if tokens_run_fastest(hidden) else hidden)[None]
        if decoding and self.records_graphs:
            hidden = self._graphs.run(self._through_layers, hidden, batch)
        else:
            hidden = self._through_layers(hidden, batch)
        self._current.owners = batch.last_owners
        logits = self._head(self._norm(hidden[:, batch.last_tokens]))[0, : len(chunks)]
        return finish(self._model_config, logits) if (finish := self._architecture.final_logits) else logits

    def _through_layers(self, hidden: Tensor, batch: Batch) -> Tensor:
        self._current.batch, self._current.owners = batch, batch.owners
        architecture, positions = self._architecture, batch.positions[None]
        if architecture.position_axes:
            positions = positions.expand(architecture.position_axes, 1, -1)
        if architecture.rotary_by_layer_type:
            kinds = self._config.layer_types
            by_kind = {kind: self._backbone.rotary_emb(hidden, positions, kind) for kind in dict.fromkeys(kinds)}
            rotations = [by_kind[kind] for kind in kinds]
        else:
            rotations = [self._backbone.rotary_emb(hidden, positions)] * len(self._layers)
        for layer, rotation in zip(self._layers, rotations, strict=True):
            hidden = layer(hidden, position_embeddings=rotation)
        return hidden

    def _stand_in(self, module: Any, role: str = "") -> nn.Module:
        """`role` is the attribute under which its parent holds it."""
        architecture, config, current, names = self._architecture, self._config, self._current, self._names
        if isinstance(module, nn.Linear):
            return layers.Linear(current, names[id(module.weight)], names.get(id(module.bias)))
        if isinstance(module, type(self._backbone.norm)):
            token_axis = 2 if role in architecture.heads_first_norms else 1
            weight = names[id(module.weight)]
            return layers.RMSNorm(current, weight, config.rms_norm_eps, architecture.gain_offset, token_axis)
        is_silu = getattr(config, "hidden_act", None) == "silu"
        if role == "mlp" and architecture.gated_mlp and is_silu and module.up_proj.bias is None:
            gate, up, down = (names[id(p.weight)] for p in (module.gate_proj, module.up_proj, module.down_proj))
            return layers.GatedMLP(current, gate, up, down, is_last=module is self._backbone.layers[-1].mlp)
        shell = copy.copy(module)
        shell._modules = {name: self._stand_in(child, name) for name, child in module.named_children()}
        shell.training = False
        if role == "self_attn":
            shell.config, shell.current = config, current
        if role == "linear_attn":
            shell.norm = layers.RMSNorm(current, names[id(module.norm.weight)], config.rms_norm_eps)
            return layers.GatedDeltaNet(current, shell, names[id(module.A_log)].removesuffix(".A_log"))
        if are_plain_experts(module):
            shell.forward = experts_forward(module, names, self.population, lambda _: current.owners)
        for key, tensor in module.named_parameters(recurse=False):  # such as a router's
            stand_in = Perturbed(names[id(tensor)], tensor, self.population, lambda _: current.owners, tensor.dtype)
            vars(shell)[key] = stand_in
        return shell
