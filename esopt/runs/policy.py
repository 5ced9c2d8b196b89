"""From settings and a history to an engine that holds the weights of some generation."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from esopt.config import BatchConfig, Config, ModelConfig, SamplingConfig, validate
from esopt.engines import Engine, model_files
from esopt.engines.loading import ChatCheck, open_local_engine
from esopt.errors import EsoptError
from esopt.pool.engine import WorkerPool
from esopt.rollout import Rollout
from esopt.runs.history import History, Line, Record, Snapshot
from esopt.tasks import Task
from esopt.tasks.environments.sessions import Environments


def load_engine(model: Config | ModelConfig | str, batch: BatchConfig | None = None) -> Engine:
    """An engine on a model, by hub name or folder. A whole `Config` also chooses `engine` and `workers`."""
    model = ModelConfig(model) if isinstance(model, str) else model
    config = Config(model=model) if isinstance(model, ModelConfig) else model
    config = replace(config, batch=batch or config.batch)
    validate(config)
    return _open_engine(config, Path())


def _open_engine(config: Config, spill_dir: Path, check: ChatCheck = bool) -> Engine:
    return WorkerPool(config, spill_dir, check) if config.workers > 1 else open_local_engine(config, spill_dir, check)


def base_model(config: Config, history: History | None) -> ModelConfig:
    """In the revision and dtype that the history names."""
    if not (history and history.origin):
        return config.model
    model, recorded = config.model, history.origin.model
    if model.dtype not in ("auto", recorded["dtype"]):
        raise EsoptError(
            f"The history was made in {recorded['dtype']}, so it cannot replay in model.dtype={model.dtype}."
        )
    revision = model.revision if model.name != recorded["name"] else recorded["revision"]
    return replace(model, dtype=recorded["dtype"], revision=revision)


def fitted_to(engine: Engine, config: Config) -> Config:
    """With `es.parameters=auto` settled: all tensors, or those that keep low-rank members in one batch."""
    if not ("es" in config.sections and config.es.parameters == "auto"):
        return config
    chosen = (config.es.noise == "low_rank" and engine.batchable()) or "all"
    return replace(config, es=replace(config.es, parameters=chosen if isinstance(chosen, str) else list(chosen)))


def is_untouched(config: Config, history: History) -> bool:
    """Whether the base model's files are as the run last saw them. No weights are read."""
    if not history.origin or "stamp" not in (recorded := history.origin.model):
        return False
    try:
        folder, _ = model_files.locate(base_model(config, history))
    except EsoptError:  # the workers of a cluster may have it all the same
        return False
    files = model_files.fingerprints(folder)
    return recorded["stamp"] == model_files.weights_stamp(folder) and files.items() <= recorded["files"].items()


class Policy:
    """A base model and a skill, moved forward through a history. `engine` holds the base; by default it is loaded."""

    def __init__(
        self, config: Config, history: History | None, engine: Engine | None = None, check: ChatCheck = bool
    ) -> None:
        self._owns_engine = engine is None
        if engine is None:
            spill_dir = Path() if history is None else history.path.parent
            engine = _open_engine(replace(config, model=base_model(config, history)), spill_dir, check)
        elif isinstance(engine, Engine):
            check(engine.chat)
        else:
            raise EsoptError(f"An engine must inherit from esopt.Engine, and {type(engine).__name__} does not.")
        self.engine, self._skill, self.generation, self.history = engine, config.skill, 0, history
        self.fixed_skill: str | None = None  # replaces the history's skills
        self.base = {"name": config.model.name, "revision": None, "dtype": config.model.dtype, **engine.base}
        if history is not None:
            files = engine.chat.fingerprints | engine.base.get("files", {})
            self.base |= {"fingerprint": engine.fingerprint(), "files": files}
        if history and history.origin and (change := history.origin.model_change(self.base)):
            self.close()
            raise EsoptError(
                f"{config.model.name} is not the base model of this run: its {change} from what the history was made "
                f"with, {history.origin.model['name']} (revision {history.origin.model['revision']})."
            )

    def close(self) -> None:
        if self._owns_engine:
            self.engine.close()

    @property
    def skill(self) -> str:
        return self._skill if self.fixed_skill is None else self.fixed_skill

    @property
    def model(self) -> Any:
        """The torch module, for methods that store weights."""
        if self.engine.model is None:
            raise EsoptError("A method that stores weights needs engine=transformers and workers=1.")
        return self.engine.model

    def rollout(self, task: Task, environments: Environments, sampling: SamplingConfig) -> Rollout:
        if isinstance(self.engine, WorkerPool):  # it runs the environments on its workers
            return self.engine.rollout(task, environments, sampling)
        return Rollout(self.engine, task, environments, sampling)

    def advance(self, generation: int) -> None:
        records = self.history.records[self.generation : generation] if self.history else []
        for record in tqdm(records, "Replaying the history", leave=False, disable=len(records) < 2 or None):
            self.apply(record)
        if records and isinstance(records[-1], Snapshot):
            self._load(records[-1])

    def apply(self, record: Line) -> None:
        if isinstance(record, Record):
            self.engine.apply(record.update)
        self._skill = self._skill if record.skill is None else record.skill
        self.generation = record.generation

    def _load(self, snapshot: Snapshot) -> None:
        from esopt.runs.tensor_files import load_tensors

        assert self.history is not None
        path, what = self.history.weights_path(snapshot.generation), f"the weights of generation {snapshot.generation}"
        if not path.exists():
            raise EsoptError(f"Cannot load {what}: there is no {path}.")
        load_tensors(dict(self.model.named_parameters()), [path], what)
        if self.engine.fingerprint() != snapshot.fingerprint:
            raise EsoptError(f"{path} does not hold {what}: it is damaged, or from another run.")
