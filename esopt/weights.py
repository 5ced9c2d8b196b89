"""A model's weights under training: updates that lose nothing to rounding, and members that leave no trace."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

import torch
from torch import Tensor

from esopt.memory import host_zeros
from esopt.noise import Noise
from esopt.optimizer import Member, Update


class Weights:
    """Edits a model's tensors in place. They go by checkpoint name, and tied tensors appear once.

    The float32 master of a bfloat16 tensor is never stored whole. Its upper 16 bits, rounded, are the tensor
    itself, and what the rounding left over stays in host memory.
    """

    def __init__(self, tensors: dict[str, Tensor], spill_dir: Path, kernels: bool = False) -> None:
        self.tensors = {name: tensor.detach() for name, tensor in tensors.items()}
        first = next(iter(self.tensors.values()))
        self.noise = Noise(first.device, first.dtype, kernels)
        self._spill_dir = spill_dir
        self._residuals: dict[str, Tensor] | None = None
        self._backup: dict[str, Tensor] = {}
        self._backup_is_current = False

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
                    tensor.view(-1)[part] += step

    @contextmanager
    def perturbed(self, member: Member, names: Sequence[str]) -> Iterator[None]:
        """Inside, the named tensors are the member's. They come back from a copy: subtracting would round."""
        if list(self._backup) != list(names):
            self._backup = self._host_zeros_like({name: self.tensors[name] for name in names})
            self._backup_is_current = False
        backup = self._backup
        if not self._backup_is_current:
            for name, copy in backup.items():
                copy.copy_(self.tensors[name])
            self._backup_is_current = True
        try:
            for name in names:
                tensor = self.tensors[name]
                for part, noise in self.noise.weighted_sum([member], [1.0], name, tensor.shape):
                    tensor.view(-1)[part] += noise.mul_(member.sigma)
            yield
        finally:
            for name, copy in backup.items():
                self.tensors[name].copy_(copy)

    def _host_zeros_like(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        sizes = [-(-tensor.nbytes // 8) * 8 for tensor in tensors.values()]  # aligned for any dtype
        pinned = self.noise.kernels and self.noise.device.type == "cuda"
        blocks = host_zeros(sum(sizes), self._spill_dir, pinned).split(sizes) if tensors else ()
        return {
            name: block[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for (name, tensor), block in zip(tensors.items(), blocks, strict=True)
        }


def _add_to_master(rounded: Tensor, residual: Tensor, step: Tensor) -> None:
    """The master's bits are (rounded's bits << 16) + residual, with the residual a signed 16-bit number."""
    upper, lower = rounded.view(torch.int16), residual.view(torch.int16)
    bits = (upper.int() << 16).add_(lower.to(upper.device))
    bits.view(torch.float32).add_(step)
    nearest = (bits + 0x8000) >> 16
    upper.copy_(nearest)
    lower.copy_(bits.sub_(nearest << 16).short())
