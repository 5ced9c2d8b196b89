"""Rollouts on the model under training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from esopt import BatchConfig, Decoder, Engine, Member, SamplingConfig, TransformersEngine, Update


class TransientEngine(Engine):
    """Decodes on a new engine each time, whose cache is gone before the backward pass needs the memory."""

    def __init__(self, idle: Engine, model: Any, batch: BatchConfig) -> None:
        """`idle` is an engine on `model`. It never decodes, and so never has a cache."""
        self.model, self._idle, self._batch = model, idle, batch
        self.chat, self.parameter_count = idle.chat, idle.parameter_count
        self.context, self.rows = idle.context, idle.rows

    def capacity(self, member: Member | None) -> int:
        return self._idle.capacity(member)

    def apply(self, update: Update) -> None:
        raise NotImplementedError("The optimiser's master weights would undo this update.")

    def fingerprint(self) -> str:
        return self._idle.fingerprint()

    def checksum(self) -> str:
        return self._idle.checksum()

    @contextmanager
    def decoder(self, members: Sequence[Member | None], sampling: SamplingConfig) -> Iterator[Decoder]:
        with TransformersEngine(self.model, self.chat, self._batch).decoder(members, sampling) as decoder:
            yield decoder
