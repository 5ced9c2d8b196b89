"""From settings and a history to an engine that holds the weights of some generation.

torch is imported only when a checkpoint is opened, so that mistakes in the settings are reported at once.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from esopt.config import BatchConfig, Config, ModelConfig, SamplingConfig, validate
from esopt.environments.sessions import Environments
from esopt.errors import EsoptError
from esopt.history import History, Line, Record, Snapshot
from esopt.rollout import Rollout
from esopt.tasks import Task

if TYPE_CHECKING:
    from esopt.engines import Engine


def load_engine(model: Config | ModelConfig | str, batch: BatchConfig | None = None) -> "Engine":
    """An engine on a chat model, by hub name or folder. A whole `Config` also chooses `engine` and `workers`."""
    model = ModelConfig(model) if isinstance(model, str) else model
    config = Config(model=model) if isinstance(model, ModelConfig) else model
    config = replace(config, batch=batch or config.batch)
    validate(config)
    return open_engine(config, Path())[0]


def open_engine(config: Config, spill_dir: Path) -> tuple["Engine", dict[str, Any]]:
    """The engine, and the name, revision and dtype of the model that it holds."""
    if config.workers > 1:
        from esopt.engines.pool.cluster import connected

        with ExitStack() as connection:
            options = connection.enter_context(connected(config))
            from esopt.engines.pool.engine import Pool  # not before: `connected` says if Ray is missing

            pool = Pool(config, spill_dir, options, connection)
            return pool, dict(pool.base)
    from esopt.checkpoint import Checkpoint

    checkpoint = Checkpoint(config.model)
    base = {"name": config.model.name, "revision": checkpoint.revision, "dtype": checkpoint.dtype_name}
    if config.engine == "vllm":
        from esopt.engines.vllm.engine import VllmEngine

        return VllmEngine(checkpoint, config, spill_dir), base
    return checkpoint.engine(config.batch, spill_dir), base


def base_model(config: Config, history: History | None) -> ModelConfig:
    """In the revision and dtype that the history names."""
    return _pinned(config.model, history.origin.model) if history and history.origin else config.model


class Policy:
    """A base model and a skill, moved forward through a history. `engine` holds the base; by default it is loaded."""

    def __init__(self, config: Config, history: History | None, engine: "Engine | None" = None) -> None:
        self.base: dict[str, Any] = {"name": config.model.name, "revision": None, "dtype": config.model.dtype}
        self.close: Callable[[], object] = bool  # an engine that was given is its owner's to close
        if engine is None:
            spill_dir = Path() if history is None else history.path.parent
            engine, self.base = open_engine(replace(config, model=base_model(config, history)), spill_dir)
            self.close = getattr(engine, "close", bool)
        self.engine, self.skill, self.generation, self._history = engine, config.skill, 0, history
        if history is not None:
            self.base["fingerprint"] = engine.fingerprint()
        if history and history.origin and (recorded := history.origin.model)["fingerprint"] != self.base["fingerprint"]:
            self.close()
            raise EsoptError(
                f"{config.model.name} is not the base model of this run: its weights differ from those of "
                f"{recorded['name']} (revision {recorded['revision']}), on which the history was made."
            )

    def rollout(self, task: Task, environments: Environments, sampling: SamplingConfig) -> Rollout:
        """A pool has a rollout of its own, which runs the environments on its workers."""
        return getattr(self.engine, "rollout", partial(Rollout, self.engine))(task, environments, sampling)

    @property
    def model(self) -> Any:
        """The torch module, for methods that store weights."""
        if not hasattr(self.engine, "model"):
            raise EsoptError("GRPO and PPO need a TransformersEngine: engine=transformers and workers=1.")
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
