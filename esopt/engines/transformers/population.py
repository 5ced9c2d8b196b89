"""Applies each token's own member's weights, without any member's weights being stored."""

from collections.abc import Sequence

import torch
from torch import Tensor

from esopt.engines.transformers.batch import Owners
from esopt.noise import Window, gaussians
from esopt.optimizer import Member
from esopt.weights import Weights


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T. On a CPU the transposed product is faster for the few hundred rows of a typical pass."""
    return (weight @ x.T).T if x.is_cpu else x @ weight.T


class Population:
    """The noise of the members that are being served, by tensor name."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.load([None])

    def load(self, served: Sequence[Member | None]) -> None:
        self.size = len(served)
        members = [member for member in served if member]
        self.sigma = members[0].sigma if members else 0.0
        self._windows: dict[str, list[Window]] = {}
        self.small: dict[str, Tensor] = {}  # [members, ...] in float32, where sigma is not lost beside a weight of 1
        seeds = [member.seed for member in members]
        for name, tensor in self._weights.tensors.items():
            if tensor.ndim != 2:
                self.small[name] = tensor.float()[None]
                if members:
                    noise = gaussians(seeds, name, 0, tensor.numel(), tensor.device).view(-1, *tensor.shape)
                    self.small[name] = self.small[name] + noise.mul_(self.sigma)
            elif members and members[0].table:
                self._windows[name] = [
                    Window(rows, gaussian, row_signs.to(tensor.dtype), column_signs.to(tensor.dtype))
                    for rows, gaussian, row_signs, column_signs in self._weights.noise.windows(
                        members, name, tensor.shape
                    )
                ]

    def vector(self, name: str, owners: Owners) -> Tensor:
        """[tokens or 1, n]: each token's member's copy of a one-dimensional tensor."""
        values = self.small[name]
        if len(values) == 1:
            return values
        return linear(owners.one_hot.float(), values.T) if values.is_cpu else values[owners.members]

    def lookup(self, name: str, tokens: Tensor, owners: Owners) -> Tensor:
        """W[t] + sigma * r[t] * (E[t] * s)"""
        embedded = self._weights.tensors[name][tokens]
        for rows, gaussian, row_signs, column_signs in self._windows.get(name, ()):
            local = (tokens - rows.start).clamp(0, len(gaussian) - 1)
            row_sign = row_signs[owners.members, local] * (local + rows.start == tokens)  # 0 outside this window
            embedded.addcmul_(gaussian[local] * column_signs[owners.members], row_sign[:, None], value=self.sigma)
        return embedded

    def multiply(self, name: str, x: Tensor, owners: Owners) -> Tensor:
        """[tokens, columns] -> [tokens, rows]"""
        weight, windows = self._weights.tensors[name], self._windows.get(name)
        if not windows:
            return linear(x, weight)
        if not owners.spans:
            return self._multiply_twice(x, weight, windows, owners.one_hot)
        y = x.new_empty(len(weight), len(x)).T if x.is_cpu else x.new_empty(len(x), len(weight))
        if mixed := owners.mixed:
            y[:mixed] = self._multiply_twice(x[:mixed], weight, windows, owners.one_hot[:mixed])
        # With many tokens of one member it is cheaper to form that member's matrix and multiply once.
        formed = torch.empty_like(weight)
        for member, span in owners.spans:
            for rows, gaussian, row_signs, column_signs in windows:
                torch.mul(gaussian, column_signs[member], out=formed[rows])
                torch.addcmul(
                    weight[rows], formed[rows], row_signs[member, :, None], value=self.sigma, out=formed[rows]
                )
            torch.mm(x[span], formed.T, out=y[span])
        return y

    def _multiply_twice(self, x: Tensor, weight: Tensor, windows: list[Window], one_hot: Tensor) -> Tensor:
        """y = x W^T + sigma * ((x * s) E^T) * r, where the one-hot products pick each token's signs."""
        y = linear(x, weight)
        for rows, gaussian, row_signs, column_signs in windows:
            flipped = linear(one_hot, column_signs.T).mul_(x)
            y[:, rows].addcmul_(linear(flipped, gaussian), linear(one_hot, row_signs.T), value=self.sigma)
        return y
