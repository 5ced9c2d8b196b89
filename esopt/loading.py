"""From settings and a history to an engine that holds the weights of some generation.

torch is imported only when a checkpoint is opened, so that mistakes in the settings are reported at once.
"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from esopt.config import BatchConfig, Config, ModelConfig, validate
from esopt.errors import EsoptError
from esopt.history import History, Line, Record, Snapshot

if TYPE_CHECKING:
    from esopt.checkpoint import Checkpoint
    from esopt.engines import Engine


def load_engine(model: ModelConfig | str, batch: BatchConfig | None = None) -> "Engine":
    """An engine on a chat model, by hub name or folder."""
    config = Config(model=ModelConfig(model) if isinstance(model, str) else model, batch=batch or BatchConfig())
    validate(config)
    return open_checkpoint(config, None).engine(config.batch, Path())


def open_checkpoint(config: Config, history: History | None) -> "Checkpoint":
    """The base model, in the revision and dtype that the history names."""
    from esopt.checkpoint import Checkpoint

    return Checkpoint(_pinned(config.model, history.origin.model) if history and history.origin else config.model)


class Policy:
    """A base model and a skill, moved forward through a history. `engine` holds the base; by default it is loaded."""

    def __init__(self, config: Config, history: History | None, engine: "Engine | None" = None) -> None:
        self.base: dict[str, Any] = {"name": config.model.name, "revision": None, "dtype": config.model.dtype}
        if engine is None:
            checkpoint = open_checkpoint(config, history)
            self.base |= {"revision": checkpoint.revision, "dtype": checkpoint.dtype_name}
            engine = checkpoint.engine(config.batch, Path() if history is None else history.path.parent)
        self.engine, self.skill, self.generation, self._history = engine, config.skill, 0, history
        if history is not None:
            self.base["fingerprint"] = engine.fingerprint()
        if history and history.origin and (recorded := history.origin.model)["fingerprint"] != self.base["fingerprint"]:
            raise EsoptError(
                f"{config.model.name} is not the base model of this run: its weights differ from those of "
                f"{recorded['name']} (revision {recorded['revision']}), on which the history was made."
            )

    @property
    def model(self) -> Any:
        """The torch module, for methods that store weights."""
        if not hasattr(self.engine, "model"):
            raise EsoptError(f"GRPO and PPO need a TransformersEngine, not a {type(self.engine).__name__}.")
        return self.engine.model

    def advance(self, generation: int) -> None:
        records = self._history.records[self.generation : generation] if self._history else []
        for record in tqdm(records, "Replaying the history", leave=False, disable=len(records) < 2 or None):
            self.apply(record)
        if records and isinstance(records[-1], Snapshot):
            self._load(records[-1])

    def apply(self, record: Line) -> None:
        if isinstance(record, Record):
            self.engine.apply(record.update)
        self.skill = self.skill if record.skill is None else record.skill
        self.generation = record.generation

    def _load(self, snapshot: Snapshot) -> None:
        from esopt.tensor_files import load_tensors

        assert self._history is not None
        path, what = self._history.weights_path(snapshot.generation), f"the weights of generation {snapshot.generation}"
        if not path.exists():
            raise EsoptError(f"Cannot load {what}: there is no {path}.")
        load_tensors(dict(self.model.named_parameters()), [path], what)
        if self.engine.fingerprint() != snapshot.fingerprint:
            raise EsoptError(f"{path} does not hold {what}: it is damaged, or from another run.")


def _pinned(model: ModelConfig, recorded: dict[str, Any]) -> ModelConfig:
    if model.dtype not in ("auto", recorded["dtype"]):
        raise EsoptError(
            f"The history was made in {recorded['dtype']}, so it cannot replay in model.dtype={model.dtype}."
        )
    revision = model.revision if model.name != recorded["name"] else recorded["revision"]
    return replace(model, dtype=recorded["dtype"], revision=revision)
