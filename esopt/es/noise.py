"""The noise that a seed names: a function of the seed, the checkpoint's tensor name and the index alone.

Histories store only seeds, so these values are part of the stored format and golden tests pin them.
Integer hashing and a table of normal quantiles give the same bits on every device.

    independent     eps_i = a Gaussian of member i's own
    shared          eps_i = E * outer(r_i, s_i)     for matrices (Flipout, arXiv 1803.04386), else as above
    low_rank        eps_i = sum_j outer(r_ij, s_ij) / sqrt(k)     likewise (after EGGROLL, arXiv 2511.16652)

E is a window into the generation's table, and r_i and s_i are member i's random signs, k pairs for rank k.
For `low_rank` noise, a stack of matrices such as a mixture's experts is one tall matrix.
With a focus, s_i is a sum of the matrix's stored directions, each with a random sign.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from esopt.es.selection import is_stack
from esopt.es.update import Member, NoiseTable
from esopt.seeds import derive_seed

ALIGNMENT = 64  # of a window's offset, for matrix-multiplication kernels
CPU = torch.device("cpu")


def _signed(word: int) -> int:
    return word - 2**64 if word >= 2**63 else word


def _random_int16(keys: Sequence[int], start: int, count: int, device: torch.device) -> Tensor:
    """[keys, count]: SplitMix64 from each key, every 64-bit output cut into four little-endian numbers."""
    counters = torch.arange(start // 4 + 1, (start + count + 3) // 4 + 1, device=device)
    words = counters.mul_(_signed(0x9E3779B97F4A7C15)) + torch.tensor(keys, device=device)[:, None]
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, None)):
        words ^= (words >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # the mask makes the shift unsigned
        if multiplier:
            words *= _signed(multiplier)
    return words.view(torch.int16)[:, start % 4 : start % 4 + count]


@cache
def _quantiles(device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Rounded to bfloat16, so that a model of either dtype is evaluated on the very noise that updates it."""
    inverse_cdf = NormalDist().inv_cdf
    return torch.tensor([inverse_cdf((rank + 0.5) / 2**16) for rank in range(2**16)]).bfloat16().to(device, dtype)


def gaussians(seeds: Sequence[int], name: str, start: int, count: int, device: torch.device) -> Tensor:
    """[seeds, count] standard normals: a stretch of each seed's stream for the tensor `name`."""
    ranks = _random_int16([derive_seed(seed, name) for seed in seeds], start, count, device).int().add_(2**15)
    return _quantiles(device).index_select(0, ranks.flatten()).view(len(seeds), count)


def _signs(seeds: Sequence[int], label: str, count: int, device: torch.device) -> Tensor:
    return torch.where(_random_int16([derive_seed(seed, label) for seed in seeds], 0, count, device) < 0, -1.0, 1.0)


def signs_of(members: Sequence[Member], device: torch.device) -> Tensor:
    """[members, 1]"""
    return torch.tensor([[float(member.sign)] for member in members]).to(device, non_blocking=True)


@cache
def _signs_of_bytes(device: torch.device) -> Tensor:
    """[256, 8]: -1 for each bit that is set, from the lowest."""
    return (1.0 - 2 * (torch.arange(256)[:, None] >> torch.arange(8) & 1)).to(device)


class Factors(NamedTuple):
    """Member i's noise on a matrix is left[i].T @ right[i], up to a scale."""

    left: Tensor  # [members, k, rows]
    right: Tensor  # [members, k, columns]


def factors(
    members: Sequence[Member], name: str, shape: torch.Size, device: torch.device, focused: bool = True
) -> Factors:
    """Of `low_rank` noise. With a focus but not `focused`, the right factor holds the signs of its directions."""
    rank, basis = members[0].rank, members[0].focus.bases[name] if members[0].focus else None
    rows = math.prod(shape[:-1])
    count = rows + (shape[-1] if basis is None else len(basis))
    words = _random_int16([derive_seed(m.seed, name, "factors") for m in members], 0, -(-rank * count // 16), CPU)
    octets = words.view(torch.uint8).int().flatten().to(device, non_blocking=True)
    signs = _signs_of_bytes(device).index_select(0, octets).view(len(members), -1)[:, : rank * count]
    left, right = signs.unflatten(1, (rank, count)).split([rows, count - rows], dim=2)
    if basis is not None and focused:  # exact in any order: see `on_grid`
        right = (right.double() @ torch.tensor(basis, device=device).double()).float()
    return Factors(left * signs_of(members, device)[..., None], right)


def on_grid(basis: Tensor) -> Tensor:
    """Rounded to 16 bits of its largest number, so that any signed sum of up to 256 rows is exact in float32."""
    grid = 2.0 ** (math.frexp(basis.abs().max().item())[1] - 16)
    return (basis / grid).round_().mul_(grid)


def stretches(count: int, device: torch.device, unit: int = 1) -> Iterator[slice]:
    """Cuts `count` items of `unit` numbers each, so that temporaries fit a CPU's cache or are slight on a GPU."""
    step = max((2**19 if device.type == "cpu" else 2**22) // unit, 1)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


class Window(NamedTuple):
    """The shared noise of some rows of a matrix: member i's is `gaussian * outer(row_signs[i], column_signs[i])`."""

    rows: slice
    gaussian: Tensor  # [rows, columns], a view of the table
    row_signs: Tensor  # [members, rows]
    column_signs: Tensor  # [members, columns]


class Noise:
    """Makes noise on one device, and owns the buffer that holds the current table."""

    def __init__(self, device: torch.device, dtype: torch.dtype, kernels: bool = False) -> None:
        self.device, self.kernels = device, kernels
        self._table: NoiseTable | None = None
        self._buffer = torch.empty(0, device=device, dtype=dtype)

    def windows(self, members: Sequence[Member], name: str, shape: torch.Size) -> Iterator[Window]:
        """The windows that cover a matrix, for members of one generation. Valid until another table is used."""
        table, seeds = members[0].table, [member.seed for member in members]
        assert table is not None
        self.fill(table)
        signs, (rows, columns) = signs_of(members, self.device), shape
        rows_per_window = table.size // columns
        for first in range(0, rows, rows_per_window):
            height = min(rows_per_window, rows - first)
            positions = (table.size - height * columns) // ALIGNMENT + 1
            offset = derive_seed(name, "offset", first) % positions * ALIGNMENT
            yield Window(
                slice(first, first + height),
                self._buffer[offset : offset + height * columns].view(height, columns),
                _signs(seeds, f"{name}/rows/{first}", height, self.device).mul_(signs),
                _signs(seeds, f"{name}/columns/{first}", columns, self.device),
            )

    def weighted_sum(
        self, members: Sequence[Member], scores: Sequence[float], name: str, shape: torch.Size
    ) -> Iterator[tuple[slice, Tensor]]:
        """sum_i scores[i] * eps_i in float32, piece by piece: a slice of the flattened tensor, and its values."""
        # On this grid every partial sum of +-scores is exact in float32, so the matrix product below gives the
        # same bits in whatever order a library adds. For 32 z-scores the grid is 2^-18.
        rank = members[0].rank
        grid = 2.0 ** (math.frexp(max(rank, 1) * sum(map(abs, scores)))[1] - 23)
        weights = torch.tensor([round(score / grid) * grid for score in scores], device=self.device)
        if rank and is_stack(shape) and not members[0].dense_stacks:
            shape = torch.Size([shape[0] * shape[1], shape[2]])
        if rank and len(shape) == 2:
            left, right = factors(members, name, shape, self.device)
            exact = torch.float64 if members[0].focus else torch.float32  # a focused factor has 24 bits, a sign one
            weighted_rows, right = (
                (left * weights[:, None, None]).flatten(0, 1).T.to(exact),
                right.flatten(0, 1).to(exact),
            )
            for rows in stretches(shape[0], self.device, shape[1]):
                total = (weighted_rows[rows] @ right).float().flatten()
                yield slice(rows.start * shape[1], rows.stop * shape[1]), total.mul_(rank**-0.5) if rank > 1 else total
            return
        if members[0].table is not None and len(shape) == 2:
            columns = shape[1]
            for window in self.windows(members, name, shape):
                weighted_rows = window.row_signs.T * weights
                for rows in stretches(len(weighted_rows), self.device, columns):
                    total = (weighted_rows[rows] @ window.column_signs).mul_(window.gaussian[rows]).flatten()
                    start = (window.rows.start + rows.start) * columns
                    yield slice(start, start + len(total)), total
            return
        weights *= signs_of(members, self.device)[:, 0]
        if self.kernels:
            from esopt.es.kernels import weighted_gaussians

            keys = torch.tensor([derive_seed(member.seed, name) for member in members], device=self.device)
            for part in stretches(shape.numel(), self.device):
                yield part, weighted_gaussians(keys, weights, _quantiles(self.device, torch.bfloat16), part)
        else:
            for part in stretches(shape.numel(), self.device):
                total = torch.zeros(part.stop - part.start, device=self.device)
                for member, weight in zip(members, weights, strict=True):
                    # Two operations: a fused multiply-add would round differently from one processor to the next.
                    total += gaussians([member.seed], name, part.start, len(total), self.device)[0].mul_(weight)
                yield part, total

    def fill(self, table: NoiseTable) -> Tensor:
        """The table's numbers. Tables of one size, one after another, are at one address."""
        if table == self._table:
            return self._buffer
        if len(self._buffer) != table.size:
            self._buffer = self._buffer.new_empty(table.size)
        self._table = None  # an interrupted fill must not pass for the old table
        for part in stretches(table.size, self.device):
            self._buffer[part] = gaussians([table.seed], "table", part.start, part.stop - part.start, self.device)[0]
        self._table = table
        return self._buffer
