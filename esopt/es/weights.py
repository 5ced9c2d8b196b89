"""A model's weights under training: updates that lose nothing to rounding, and members that leave no trace."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

import torch
from torch import Tensor

from esopt.errors import EsoptError
from esopt.es.memory import Address, SharedBytes, host_zeros, mapped
from esopt.es.noise import Noise, stretches
from esopt.es.selection import holds_matrices, select
from esopt.es.update import Focus, Member, Parameters, Update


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
        self._given = tensors
        self.tensors = {name: tensor.detach() for name, tensor in tensors.items()}
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        first = next(iter(self.tensors.values()))
        self.noise = Noise(device or first.device, first.dtype, kernels)
        self._spill_dir = spill_dir
        self._pinned = kernels and self.noise.device.type == "cuda"
        self._selections: dict[Parameters, list[str]] = {}
        self._moved: set[str] = set()  # the tensors that updates have reached
        self._base: dict[str, Tensor] = {}  # those as they were, for an anchor
        self._residuals: dict[str, Tensor] = {}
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

    def covered(self, parameters: Parameters, focus: Focus | None = None) -> list[str]:
        """The names of the tensors that a member with these `parameters` perturbs, and that its term updates."""
        if parameters not in self._selections:
            self._selections[parameters] = select(parameters, self.shapes)
        frozen = self.frozen()
        return [n for n in self._selections[parameters] if n not in frozen and (focus is None or n in focus.bases)]

    def frozen(self) -> set[str]:
        """A model that wants no gradient at all is set up for inference, which says nothing about what to train."""
        names = {name for name, tensor in self._given.items() if not tensor.requires_grad}
        return names if len(names) < len(self._given) else set()

    def apply(self, update: Update) -> None:
        sums = [(part, self.covered(part.parameters, part.focus)) for part in update.sums if any(part.coefficients)]
        self._prepare(update, {name for _, names in sums for name in names})
        for name, base in self._base.items() if update.anchor else ():
            for part in stretches(base.numel(), self.noise.device):
                back = base.view(-1)[part].to(self.noise.device, torch.float32, copy=True)
                self._add(name, part, back.sub_(self._master(name, part)).mul_(update.anchor or 0))
        for noise_sum, names in sums:
            members = [member for member, _ in noise_sum.terms]
            for name in names:
                for part, step in self.noise.weighted_sum(members, noise_sum.coefficients, name, self.shapes[name]):
                    self._add(name, part, step.mul_(update.step_size))

    @contextmanager
    def perturbed(self, member: Member, matrices_only: bool = False) -> Iterator[None]:
        """Inside, the tensors are the member's. They come back from a copy: subtracting would round."""
        covered = self.covered(member.parameters, member.focus)
        names = [name for name in covered if holds_matrices(self.shapes[name]) or not matrices_only]
        if not self._backup.keys() >= set(names):
            self._backup = self._host_zeros_like({name: self.tensors[name] for name in (*self._backup, *names)})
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

    def _prepare(self, update: Update, names: set[str]) -> None:
        """Host memory is taken only for the tensors that train, when they are first to move."""
        if update.anchor and self._moved != self._base.keys():
            raise EsoptError("An anchor needs the base weights, so the first update must have one too. It may be 0.")
        new = {name: self.tensors[name] for name in sorted(names - self._moved)}
        self._residuals |= self._host_zeros_like({n: t for n, t in new.items() if t.dtype == torch.bfloat16})
        if update.anchor is not None:
            self._base |= {name: copy.copy_(new[name]) for name, copy in self._host_zeros_like(new).items()}
        self._moved |= names
        self._backup_is_current &= not (names or update.anchor)

    def _master(self, name: str, part: slice) -> Tensor:
        """The master's bits are (the tensor's bits << 16) + residual, with the residual a signed 16-bit number."""
        values = self.tensors[name].view(-1)[part].to(self.noise.device)
        if name not in self._residuals:
            return values
        residual = self._residuals[name].view(-1)[part].view(torch.int16).to(values.device)
        return values.float().view(torch.int32).add_(residual).view(torch.float32)

    def _add(self, name: str, part: slice, step: Tensor) -> None:
        values = self.tensors[name].view(-1)[part]
        if name not in self._residuals:
            values += step.to(values.device)
            return
        residual = self._residuals[name].view(-1)[part].view(torch.int16)
        bits = self._master(name, part).add_(step).view(torch.int32)
        _narrow(bits, residual)
        _narrow(bits.add_(0x8000).bitwise_right_shift_(16), values.view(torch.int16))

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
    words = [t.detach().flatten().view(torch.int16 if t.nbytes % 4 else torch.int32) for t in tensors]
    stretch = 2**18 if words[0].is_cpu else 2**22
    odd = torch.arange(1, 2 * stretch, 2, device=words[0].device)  # so no one change can cancel
    sums = [part.long().mul_(odd[: len(part)]).sum() for flat in words for part in flat.split(stretch)]
    return sha256(torch.stack(sums).cpu().numpy().data).hexdigest()


def _narrow(bits: Tensor, out: Tensor) -> None:
    """Keep the lower 16 bits. A copy between devices would convert on the host, after moving twice the bytes."""
    out.copy_(bits if bits.device == out.device else bits.short())


def _sizes(tensors: dict[str, Tensor]) -> list[int]:
    return [-(-tensor.nbytes // 64) * 64 for tensor in tensors.values()]  # aligned for any dtype


def _carve(block: Tensor, like: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: piece[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for (name, tensor), piece in zip(like.items(), block.split(_sizes(like)), strict=True)
    }
