"""From settings and a history to an engine that holds the weights of some generation.

torch is imported only here, inside functions, so that mistakes in the settings are reported at once.
"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from esopt.config import BatchConfig, Config, ModelConfig, validate
from esopt.errors import EsoptError
from esopt.history import History, Record

if TYPE_CHECKING:
    from esopt.engines import Engine


def load_engine(model: ModelConfig | str, batch: BatchConfig | None = None) -> "Engine":
    """An engine on a chat model, by hub name or folder."""
    config = Config(model=ModelConfig(model) if isinstance(model, str) else model, batch=batch or BatchConfig())
    validate(config)
    return Policy(config, None).engine


class Policy:
    """A base model and a skill, moved forward through a history."""

    def __init__(self, config: Config, history: History | None) -> None:
        from esopt.checkpoint import Checkpoint
        from esopt.engines.transformers import TransformersEngine

        recorded = history.origin.model if history and history.origin else None
        self.checkpoint = checkpoint = Checkpoint(_pinned(config.model, recorded) if recorded else config.model)
        spill_dir = history.path.parent if history is not None else Path()
        self.engine = TransformersEngine(
            checkpoint.load(), checkpoint.chat, config.batch, checkpoint.stored_name, spill_dir
        )
        self.skill = config.skill
        self.generation = 0
        self._history = history
        self.base = {"name": checkpoint.name, "revision": checkpoint.revision, "dtype": checkpoint.dtype_name}
        if history is not None:
            self.base["fingerprint"] = self.engine.fingerprint()
        if recorded and recorded["fingerprint"] != self.base["fingerprint"]:
            raise EsoptError(
                f"{checkpoint.name} is not the base model of this run: its weights differ from those of "
                f"{recorded['name']} (revision {recorded['revision']}), on which the history was made."
            )

    def advance(self, generation: int) -> None:
        records = self._history.records[self.generation : generation] if self._history else []
        for record in tqdm(records, "Replaying the history", leave=False, disable=len(records) < 2 or None):
            self.apply(record)

    def apply(self, record: Record) -> None:
        self.engine.apply(record.update)
        self.skill = self.skill if record.skill is None else record.skill
        self.generation = record.generation


def _pinned(model: ModelConfig, recorded: dict[str, Any]) -> ModelConfig:
    if model.dtype not in ("auto", recorded["dtype"]):
        raise EsoptError(
            f"The history was made in {recorded['dtype']}, so it cannot replay in model.dtype={model.dtype}."
        )
    revision = model.revision if model.name != recorded["name"] else recorded["revision"]
    return replace(model, dtype=recorded["dtype"], revision=revision)
