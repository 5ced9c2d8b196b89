"""The processes that accelerate launched, or this one alone. The first leads, and the others do as it says."""

import atexit
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from esopt import Config, EsoptError

PATIENCE = timedelta(days=1)  # the others wait through the leader's evaluations and hooks


class Team:
    _group: ClassVar[Any] = None  # of the run in progress, and the only lasting reference to it

    def __init__(self, config: Config) -> None:
        """Comes before any model loads, because it chooses this process's GPU."""
        connected = dist.is_initialized()
        state = PartialState(cpu=config.model.device == "cpu" or not torch.cuda.is_available(), timeout=PATIENCE)
        if dist.is_initialized() and not connected:  # a caller's own default group is the caller's to end
            atexit.register(_destroy_default_group)
        self.rank: int = state.process_index
        self.size: int = state.num_processes

    @contextmanager
    def connected(self) -> Iterator[None]:
        """A process group for one run, whose threads have ended when the block has.

        A gloo thread takes the GIL to free the tensors of a finished collective. If Python is exiting by then, that
        aborts the process. The threads end only with the last reference to their group, and torch keeps the default
        group in default arguments, so destroying that one does not end them.
        """
        if self.size == 1:
            yield
            return
        Team._group = dist.new_group(timeout=PATIENCE)
        try:
            yield
            with suppress(EsoptError):  # a process that has hung up has passed the barrier
                self._together(dist.barrier)
        except BaseException:
            Team._group.abort()  # NCCL's orderly end would wait for processes that are waiting for this one
            raise
        finally:
            dist.destroy_process_group(Team._group)
            Team._group = None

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
                collective(*arguments, group=Team._group)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they refer to the group
            if not isinstance(error, RuntimeError):
                raise
            reason = str(error).partition("\n")[0]
            raise EsoptError(f"Process {self.rank} has lost the others, which may have said why. ({reason})") from error


def _destroy_default_group() -> None:
    """At exit, and not after a run, since accelerate does not make it again for the next."""
    if dist.is_initialized():
        dist.destroy_process_group()
