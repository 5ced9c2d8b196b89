"""How much memory there is, and host tensors that go to disk when it is too little."""

import ctypes
import logging
import os
import platform
import tempfile
import weakref
from io import FileIO
from mmap import PAGESIZE
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from esopt.errors import EsoptError

log = logging.getLogger(__name__)

MFD_CLOEXEC = 1


def host_memory() -> tuple[int, int]:
    """Total and available bytes, within the limit that a container or a Slurm job sets."""
    memory = psutil.virtual_memory()
    limit = min([memory.total, *_cgroup_limits()])
    return limit, min(memory.available, limit - psutil.Process().memory_info().rss)


def _cgroup_limits() -> list[int]:
    membership = Path("/proc/self/cgroup")
    if not membership.exists():
        return []
    group = Path(membership.read_text().rpartition("::")[2].strip().lstrip("/"))
    files = [Path("/sys/fs/cgroup", level, "memory.max") for level in (group, *group.parents)]
    return [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]


def host_cache_budget() -> int:
    """Bytes for the engine's cache. Batches follow from it, so it must not vary with small changes in free memory."""
    total, available = host_memory()
    budget = total // 4
    while budget > max(available // 2, 2**26):
        budget //= 2
    return budget


def reuse_freed_memory() -> None:
    """By default glibc hands activation-sized blocks back to the system, and every layer faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(mmap_threshold, 2**25)
        mallopt(trim_threshold, 2**27)


def host_zeros(size: int, spill_dir: Path, pinned: bool = False) -> Tensor:
    """`size` zero bytes in host memory or, if they would crowd it, mapped from a nameless file in `spill_dir`."""
    if not _fits(size, spill_dir):
        with tempfile.TemporaryFile(dir=spill_dir) as file:
            return torch.from_numpy(np.memmap(file, dtype=np.uint8, mode="w+", shape=size))
    if not pinned:
        return torch.zeros(size, dtype=torch.uint8)
    memory = np.empty(size + 2 * PAGESIZE, np.uint8)
    start = -memory.ctypes.data % PAGESIZE  # whole pages get pinned, and must hold nothing else
    return _pin(torch.from_numpy(memory[start : start + size]).zero_(), memory)


class Address(NamedTuple):
    """Where the other processes of this machine find a `SharedBytes`."""

    path: str
    in_memory: bool


class SharedBytes:
    """Like `host_zeros`, for several processes. The file has no name, so it goes when the last of them does."""

    def __init__(self, size: int, spill_dir: Path) -> None:
        in_memory = _fits(size, spill_dir)
        self._file = _memory_file() if in_memory else tempfile.TemporaryFile(dir=spill_dir)  # noqa: SIM115
        os.posix_fallocate(self._file.fileno(), 0, size)
        self.address = Address(f"/proc/{os.getpid()}/fd/{self._file.fileno()}", in_memory)


def mapped(address: Address, pinned: bool) -> Tensor:
    memory = np.memmap(address.path, dtype=np.uint8, mode="r+")
    return _pin(torch.from_numpy(memory), memory) if pinned and address.in_memory else torch.from_numpy(memory)


def _memory_file() -> FileIO:
    """Portable builds of Python lack os.memfd_create."""
    return FileIO(ctypes.CDLL(None).memfd_create(b"weights", MFD_CLOEXEC), "r+")


def _fits(size: int, spill_dir: Path) -> bool:
    if size <= 0.8 * host_memory()[1]:
        return True
    needed = f"{size / 1e9:.1f} GB of master weights"
    if size > psutil.disk_usage(str(spill_dir)).free:
        raise EsoptError(f"{needed} fit neither in host memory nor on the disk of {spill_dir}.")
    log.warning(f"{needed} do not fit in host memory. They are mapped from {spill_dir}, which is slower.")
    return False


def _pin(block: Tensor, owner: np.ndarray) -> Tensor:
    """A GPU copies pinned memory several times faster. Torch's own would round the size up to a power of two."""
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(block.data_ptr(), len(block), 0))
    weakref.finalize(owner, runtime.cudaHostUnregister, block.data_ptr()).atexit = False
    return block
