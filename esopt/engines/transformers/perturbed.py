"""A stand-in for a parameter, which gives each row of a batch its own member's values.

It is no tensor. Torch hands it every function that it is given to, and it knows those of linear layers, embeddings and
norms. Any other use raises `OutOfReach`, so no code can compute with the weights and miss the noise.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from esopt.engines.transformers.batch import Owners
from esopt.engines.transformers.population import Population
from esopt.errors import EsoptError

DESCRIBING = ("device", "shape", "size", "ndim", "dim", "requires_grad", "is_cuda")  # attributes that reveal no values


class OutOfReach(EsoptError):
    def __init__(self, name: str) -> None:
        super().__init__(f"Members cannot share a batch on {name}. Leave that tensor out of es.parameters.")
        self.name = name


@dataclass(frozen=True, eq=False)
class Perturbed:
    name: str
    tensor: Tensor
    population: Population
    owners_of: Callable[[int], Owners | None]  # of so many rows; None if they cannot be those of the batch
    dtype: torch.dtype
    transposed: bool = False  # of a matrix
    offset: float = 0.0  # of a vector, as in 1 + weight

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Tensor:
        given = (*args, *(kwargs or {}).values())
        flat = [item for value in given for item in (value if isinstance(value, list | tuple) else [value])]
        return _RULES.get(function, next(item for item in flat if isinstance(item, cls)).refuse)(*args, **kwargs or {})

    def refuse(self, *_: Any, **__: Any) -> Any:
        raise OutOfReach(self.name)

    __getitem__ = __neg__ = __sub__ = __rsub__ = __truediv__ = __pow__ = __matmul__ = refuse

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return getattr(self.tensor, attribute) if attribute in DESCRIBING else self.refuse()

    @property
    def T(self) -> "Perturbed":
        return replace(self, transposed=not self.transposed)

    def to(self, *args: Any, **kwargs: Any) -> "Perturbed":
        return replace(self, dtype=self.tensor.new_empty(0, dtype=self.dtype).to(*args, **kwargs).dtype)

    type = to

    def float(self) -> "Perturbed":
        return self.to(torch.float32)

    def __add__(self, x: Any) -> Any:
        return replace(self, offset=self.offset + x) if isinstance(x, int | float) else self._combine(torch.add, x)

    def __mul__(self, x: Any) -> Tensor:
        return self._combine(torch.mul, x)

    __radd__, __rmul__ = __add__, __mul__

    def after(self, x: Tensor) -> Tensor:
        """x @ self"""
        if self.tensor.ndim != 2 or self.offset or not isinstance(x, Tensor):
            self.refuse()
        rows = x.reshape(-1, x.shape[-1]).to(self.tensor.dtype)
        multiply = self.population.multiply if self.transposed else self.population.multiply_transposed
        y = multiply(self.name, rows, self._owners(x, len(rows)))
        return y.unflatten(0, x.shape[:-1]).to(x.dtype).contiguous()

    def rows(self, indices: Tensor) -> Tensor:
        owners = self._owners(indices[..., None], indices.numel())
        return self.population.lookup(self.name, indices.flatten(), owners).unflatten(0, indices.shape)

    def _combine(self, operation: Callable[[Tensor, Tensor], Tensor], x: Any) -> Tensor:
        """A vector acts on the last axis of x, in float32, where sigma is not lost beside a weight of 1."""
        if self.tensor.ndim != 1 or not isinstance(x, Tensor):
            self.refuse()
        members = self._owners(x, len(x)).members
        values = self.population.small[self.name][members].view(len(x), *[1] * (x.ndim - 2), -1)
        result = operation(x, values + self.offset if self.offset else values)
        return result.to(torch.promote_types(self.dtype, x.dtype))

    def _owners(self, x: Tensor, count: int) -> Owners:
        return (x.ndim > 1 and self.owners_of(len(x)) and self.owners_of(count)) or self.refuse()


def _matmul(x: Any, weight: Any) -> Tensor:
    return weight.after(x) if isinstance(weight, Perturbed) else x @ weight


def _affine(y: Tensor, weight: Any = None, bias: Any = None) -> Tensor:
    result = y if weight is None else weight * y
    return result if bias is None else bias + result


def _layer_norm(x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    return _affine(functional.layer_norm(x.float(), shape, eps=eps), weight, bias).to(x.dtype)


def _rms_norm(x: Tensor, shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
    return _affine(functional.rms_norm(x, shape, eps=eps), weight)


_RULES: dict[Any, Callable[..., Tensor]] = {
    functional.linear: lambda x, weight, bias=None: _affine(_matmul(x, weight.T), bias=bias),
    torch.addmm: lambda bias, x, weight: _affine(_matmul(x, weight), bias=bias),
    functional.embedding: lambda indices, weight, *_, **__: weight.rows(indices),
    functional.layer_norm: _layer_norm,
    functional.rms_norm: _rms_norm,
    Tensor.matmul: _matmul,
    Tensor.mul: lambda x, weight: weight * x,
    Tensor.add: lambda x, bias: bias + x,
}
