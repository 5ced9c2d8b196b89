"""A model's weights under training: updates that lose nothing to rounding, and members that leave no trace."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

import torch
from torch import Tensor

from esopt.es.memory import Address, SharedBytes, host_zeros, mapped
from esopt.es.noise import Noise
from esopt.es.strategy import Member, Update


class Weights:
    """Edits a model's tensors in place. They go by checkpoint name, and tied tensors appear once.

    The float32 master of a bfloat16 tensor is never stored whole. Its upper 16 bits, rounded, are the tensor
    itself, and what the rounding left over stays in host memory. Processes on one machine can share a master:
    one applies the updates and publishes the result, and the others follow it.
    """

    def __init__(
        self, tensors: dict[str, Tensor], spill_dir: Path, kernels: bool = False, device: torch.device | None = None
    ) -> None:
        """`device` does the arithmetic. By default it is the one that holds the tensors."""
        self.tensors = {name: tensor.detach() for name, tensor in tensors.items()}
        first = next(iter(self.tensors.values()))
        self.noise = Noise(device or first.device, first.dtype, kernels)
        self._spill_dir = spill_dir
        self._pinned = kernels and self.noise.device.type == "cuda"
        self._residuals: dict[str, Tensor] | None = None
        self._backup: dict[str, Tensor] = {}
        self._backup_is_current = False
        self._published: SharedBytes | None = None
        self._address: Address | None = None  # of the backup, if that is shared

    def fingerprint(self) -> str:
        digest = sha256()
        for name, tensor in sorted(self.tensors.items()):
            digest.update(name.encode())
            digest.update(tensor.flatten().view(torch.uint8).cpu().numpy().data)
        return digest.hexdigest()

    def apply(self, update: Update) -> None:
        """theta += alpha / G * sum_i z_i * eps_i"""
        scores = update.scores
        if not any(scores):
            return
        if self._residuals is None:
            rounded = {name: tensor for name, tensor in self.tensors.items() if tensor.dtype == torch.bfloat16}
            self._residuals = self._host_zeros_like(rounded)
        self._backup_is_current = False
        for name, tensor in self.tensors.items():
            for part, step in self.noise.weighted_sum(update.members, scores, name, tensor.shape):
                step *= update.alpha / len(scores)
                if name in self._residuals:
                    _add_to_master(tensor.view(-1)[part], self._residuals[name].view(-1)[part], step)
                else:
                    tensor.view(-1)[part] += step.to(tensor.device)

    @contextmanager
    def perturbed(self, member: Member, names: Sequence[str]) -> Iterator[None]:
        """Inside, the named tensors are the member's. They come back from a copy: subtracting would round."""
        if not self._backup.keys() >= set(names):
            self._backup = self._host_zeros_like({name: self.tensors[name] for name in names})
            self._backup_is_current = False
        self._back_up()
        try:
            for name in names:
                self._add_noise(self.tensors[name], member, name)
            yield
        finally:
            self._restore(names)

    def publish(self) -> Address:
        """Put the weights where others can follow them. They must be idle from `apply` until they have."""
        if self._published is None:
            self._published = SharedBytes(sum(_sizes(self.tensors)), self._spill_dir)
            self._map(self._published.address)
        self._back_up()
        return self._published.address

    def follow(self, address: Address) -> None:
        """Take the weights that another process has published. Its copy serves as the backup here too."""
        if address != self._address:
            self._map(address)
        self._backup_is_current = True
        self._restore(self.tensors)

    def _add_noise(self, tensor: Tensor, member: Member, name: str) -> None:
        for part, noise in self.noise.weighted_sum([member], [1.0], name, tensor.shape):
            tensor.view(-1)[part] += noise.mul_(member.sigma)

    def _back_up(self) -> None:
        if not self._backup_is_current:
            for name, copy in self._backup.items():
                copy.copy_(self.tensors[name])
            self._backup_is_current = True

    def _restore(self, names: Iterable[str]) -> None:
        for name in names:
            self.tensors[name].copy_(self._backup[name])

    def _map(self, address: Address) -> None:
        self._backup = _carve(mapped(address, self._pinned), self.tensors)
        self._address, self._backup_is_current = address, False

    def _host_zeros_like(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return _carve(host_zeros(sum(_sizes(tensors)), self._spill_dir, self._pinned), tensors) if tensors else {}


def checksum(tensors: Iterable[Tensor]) -> str:
    """Tells apart weights of one layout on one kind of device, and is quick because it never leaves that device."""
    halves = [tensor.detach().flatten().view(torch.int16) for tensor in tensors]
    stretch = 2**18 if halves[0].is_cpu else 2**22
    odd = torch.arange(1, 2 * stretch, 2, dtype=torch.int32, device=halves[0].device)  # so no one change can cancel
    sums = [(part * odd[: len(part)]).sum(dtype=torch.int32) for half in halves for part in half.split(stretch)]
    return sha256(torch.stack(sums).cpu().numpy().data).hexdigest()


def _sizes(tensors: dict[str, Tensor]) -> list[int]:
    return [-(-tensor.nbytes // 64) * 64 for tensor in tensors.values()]  # aligned for any dtype


def _carve(block: Tensor, like: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: piece[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for (name, tensor), piece in zip(like.items(), block.split(_sizes(like)), strict=True)
    }


def _add_to_master(rounded: Tensor, residual: Tensor, step: Tensor) -> None:
    """The master's bits are (rounded's bits << 16) + residual, with the residual a signed 16-bit number."""
    upper, lower = rounded.view(torch.int16), residual.view(torch.int16)
    bits = (upper.to(step.device).int() << 16).add_(lower.to(step.device))
    bits.view(torch.float32).add_(step)
    nearest = (bits + 0x8000) >> 16
    upper.copy_(nearest.short())
    lower.copy_(bits.sub_(nearest << 16).short())
