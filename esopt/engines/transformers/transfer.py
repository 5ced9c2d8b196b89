"""Copies between host and device that do not make the host wait for a GPU's queue."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def padded(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """[rows, longest]. A short row repeats its first entry, so padding never points outside the row's own data."""
    table = np.empty((len(rows), max(map(len, rows))), dtype=np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
        line[len(row) :] = row[0]
    return upload(table, device)


class Download:
    """Reading it waits for the work queued before it, and not for any queued since."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def tolist(self) -> list[int]:
        if self._done:
            self._done.synchronize()
        return self._copy.tolist()
