"""The processes that accelerate launched, or this one alone. The first leads, and the others do as it says."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from esopt import Config, EsoptError

PATIENCE = timedelta(days=1)  # the others wait through the leader's evaluations and hooks


class Team:
    def __init__(self, config: Config) -> None:
        """Comes before any model loads, because it chooses this process's GPU."""
        state = PartialState(cpu=config.model.device == "cpu" or not torch.cuda.is_available(), timeout=PATIENCE)
        self.rank: int = state.process_index
        self.size: int = state.num_processes

    def announce(self, message: Any = None) -> Any:
        """The leader's message, on every process."""
        box = [message]
        self._together(dist.broadcast_object_list, box)
        return box[0]

    def gather(self, part: Any) -> list[Any]:
        """Every process's part, on every process."""
        parts = [part] * self.size
        self._together(dist.all_gather_object, parts, part)
        return parts

    def add_up(self, tensor: Tensor, owner: int) -> None:
        """In place. Only the owner's tensor holds the sum afterwards."""
        self._together(dist.reduce, tensor, owner)

    def copy_from(self, tensor: Tensor, owner: int) -> None:
        self._together(dist.broadcast, tensor, owner)

    def _together(self, collective: Callable[..., object], *arguments: Any) -> None:
        try:
            if self.size > 1:
                collective(*arguments)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise EsoptError(f"Process {self.rank} has lost the others, which may have said why. ({reason})") from error
