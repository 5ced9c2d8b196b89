"""Applies each token's own member's weights, without any member's weights being stored."""

from collections.abc import Sequence
from importlib import import_module

import torch
from torch import Tensor
from transformers.integrations.moe import _grouped_mm

from esopt.engines.transformers.batch import Owners
from esopt.engines.transformers.operations import linear, tokens_run_fastest
from esopt.es.noise import Factors, Window, factors, gaussians, signs_of
from esopt.es.selection import holds_matrices
from esopt.es.update import Member
from esopt.es.weights import Weights


class Population:
    """The noise of the members that are being served, by tensor name."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.operations = import_module(f"{__package__}.{'kernels' if weights.noise.kernels else 'operations'}")
        self._layout: object = None
        self.load([None])

    def load(self, served: Sequence[Member | None], matrices_in_place: bool = False) -> bool:
        """Returns whether its tensors have moved. They stay where they are from one generation to the next."""
        members = [member for member in served if member]
        table, seeds = members[0].table if members else None, [member.seed for member in members]
        self.size, self.sigma = len(served), members[0].sigma if members else 0.0
        covered = set(self._weights.covered(members[0].parameters, members[0].focus)) if members else set()
        covered -= {n for n in covered if matrices_in_place and holds_matrices(self._weights.tensors[n].shape)}
        rank = self.rank = members[0].rank if members else 0
        layout = len(members), covered, rank, table and (table.size, self._weights.noise.fill(table).data_ptr())
        if moved := layout != self._layout:
            self._layout = layout
            self._kept: dict[object, Tensor] = {}
        self._windows: dict[str, list[Window]] = {}
        self._factors: dict[str, Factors] = {}  # the left one carries sigma / sqrt(k)
        self.small: dict[str, Tensor] = {}  # [members, ...] in float32, where sigma is not lost beside a weight of 1
        # A CUDA graph would record a number for good, so kernels read sigma from the device.
        where = self._weights.noise.device if self._weights.noise.kernels else "cpu"
        self._sigma = self._keep("sigma", torch.tensor(self.sigma, dtype=torch.float32, device=where))
        steps = signs_of(members, self._weights.noise.device) * self.sigma
        for name, tensor in self._weights.tensors.items():
            if not holds_matrices(tensor.shape):
                values = tensor.to(torch.float32, copy=True)[None]
                if name in covered:
                    noise = gaussians(seeds, name, 0, tensor.numel(), tensor.device)
                    values = values + noise.mul_(steps).view(-1, *tensor.shape)
                self.small[name] = self._keep(name, values)
            elif rank and name in covered:
                left, right = factors(members, name, tensor.shape, tensor.device)
                self._factors[name] = Factors(
                    self._keep((name, "left"), left.mul_(self.sigma / rank**0.5).to(tensor.dtype).contiguous()),
                    self._keep((name, "right"), right.to(tensor.dtype).contiguous()),
                )
            elif table and name in covered:
                self._windows[name] = [
                    Window(
                        rows,
                        gaussian,
                        *(self._keep((name, rows.start, side), s.to(tensor.dtype)) for side, s in enumerate(signs)),
                    )
                    for rows, gaussian, *signs in self._weights.noise.windows(members, name, tensor.shape)
                ]
        return moved

    def _keep(self, key: object, values: Tensor) -> Tensor:
        return self._kept.setdefault(key, values).copy_(values)

    def lookup(self, name: str, tokens: Tensor, owners: Owners) -> Tensor:
        """Each token's row of its own member's matrix. `owners.one_hot` is for a CUDA graph to compute, after this."""
        embedded = self._weights.tensors[name][tokens]
        if name in self._factors:
            left, right = self._factors[name]
            embedded += (left[owners.members, :, tokens][:, None] @ right[owners.members])[:, 0]
        for rows, gaussian, row_signs, column_signs in self._windows.get(name, ()):
            local = (tokens - rows.start).clamp(0, len(gaussian) - 1)
            row_sign = row_signs[owners.members, local] * (local + rows.start == tokens)  # 0 outside this window
            embedded.addcmul_(gaussian[local] * column_signs[owners.members], row_sign[:, None], value=self.sigma)
        return embedded

    def multiply(self, name: str, x: Tensor, owners: Owners) -> Tensor:
        """[tokens, columns] -> [tokens, rows]"""
        weight = self._weights.tensors[name]
        if name not in self._factors and name not in self._windows:
            return linear(x, weight)
        if not owners.spans:
            return self._multiply_mixed(name, x, owners)
        y = x.new_empty(len(weight), len(x)).T if tokens_run_fastest(x) else x.new_empty(len(x), len(weight))
        if mixed := owners.mixed:
            y[:mixed] = self._multiply_mixed(name, x[:mixed], owners)
        # With many tokens of one member it is cheaper to form that member's matrix and multiply once.
        formed = torch.empty_like(weight)
        for member, span in owners.spans:
            if name in self._factors:
                self.operations.form_low_rank(weight, self._factors[name], member, formed)
            for window in self._windows.get(name, ()):
                self.operations.form(weight, window, self._sigma, member, formed)
            torch.mm(x[span], formed.T, out=y[span])
        return y

    def multiply_transposed(self, name: str, x: Tensor, owners: Owners) -> Tensor:
        """[tokens, rows] -> [tokens, columns], as in GPT-2's layers. For low-rank noise only."""
        left, right = self._factors[name]
        y = linear(x, self._weights.tensors[name].T)
        return self.operations.add_low_rank(y, x, Factors(right, left), owners)

    def multiply_stack(self, name: str, x: Tensor, experts: Tensor, ends: Tensor, members: Tensor) -> Tensor:
        """Each row of x by the matrix of its expert and member. Rows are sorted, and expert e's end at `ends[e]`."""
        stack = self._weights.tensors[name]
        y = _grouped_mm(x.contiguous(), stack.mT, ends)
        if name in self._factors:
            left, right = self._factors[name]
            for pair in range(self.rank):
                projected = (x @ right[:, pair].T).gather(1, members[:, None])
                y.addcmul_(left[:, pair].unflatten(1, stack.shape[:2])[members, experts], projected)
        return y

    def gated(self, gate: str, up: str, x: Tensor, owners: Owners) -> Tensor:
        """silu(x gate^T) * (x up^T). This reads both products anyway, so it adds their low-rank noise on the way."""
        products = [
            linear(x, self._weights.tensors[name]) if name in self._factors else self.multiply(name, x, owners)
            for name in (gate, up)
        ]
        return self.operations.gated(*products, x, self._factors.get(gate), self._factors.get(up), owners)

    def _multiply_mixed(self, name: str, x: Tensor, owners: Owners) -> Tensor:
        weight = self._weights.tensors[name]
        if name in self._factors:
            return self.operations.add_low_rank(linear(x, weight), x, self._factors[name], owners)
        return self.operations.multiply_twice(x, weight, self._windows[name], self._sigma, owners)
