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

from esopt.engines import model_files
from esopt.engines.chat import Chat
from esopt.config import BatchConfig, Config, ModelConfig, SamplingConfig, validate
from esopt.tasks.environments.sessions import Environments
from esopt.errors import EsoptError
from esopt.runs.history import History, Line, Record, Snapshot
from esopt.rollout import Rollout
from esopt.tasks import Task

if TYPE_CHECKING:
    from esopt.engines.protocol import Engine

ChatCheck = Callable[[Chat], object]


def load_engine(model: Config | ModelConfig | str, batch: BatchConfig | None = None) -> "Engine":
    """An engine on a chat model, by hub name or folder. A whole `Config` also chooses `engine` and `workers`."""
    model = ModelConfig(model) if isinstance(model, str) else model
    config = Config(model=model) if isinstance(model, ModelConfig) else model
    config = replace(config, batch=batch or config.batch)
    validate(config)
    return open_engine(config, Path())[0]


def open_engine(config: Config, spill_dir: Path, check: ChatCheck = bool) -> tuple["Engine", dict[str, Any]]:
    """The engine, and a description of the model that it holds. `check` comes before the weights load, if it can."""
    if config.workers > 1:
        from esopt.pool.cluster import connected

        with ExitStack() as connection:
            options = connection.enter_context(connected(config))
            from esopt.pool.engine import WorkerPool  # not before: `connected` says if Ray is missing

            pool = WorkerPool(config, spill_dir, options, connection)
            with ExitStack() as on_failure:
                on_failure.callback(pool.close)
                check(pool.chat)
                on_failure.pop_all()
            return pool, dict(pool.base)
    from esopt.engines.checkpoint import Checkpoint

    checkpoint = Checkpoint(config.model)
    check(checkpoint.chat)
    base = checkpoint.description | {"stamp": model_files.weights_stamp(checkpoint.folder)}
    if config.engine == "vllm":
        from esopt.engines.vllm.engine import VllmEngine

        return VllmEngine(checkpoint, config, spill_dir), base
    return checkpoint.engine(config.batch, spill_dir), base


def base_model(config: Config, history: History | None) -> ModelConfig:
    """In the revision and dtype that the history names."""
    return _pinned(config.model, history.origin.model) if history and history.origin else config.model


def is_untouched(config: Config, history: History) -> bool:
    """Whether the base model's files are as the run last saw them. No weights are read."""
    if not history.origin or "stamp" not in (recorded := history.origin.model):
        return False
    folder, _ = model_files.locate(base_model(config, history))
    files = model_files.fingerprints(folder)
    return recorded["stamp"] == model_files.weights_stamp(folder) and files.items() <= recorded["files"].items()


class Policy:
    """A base model and a skill, moved forward through a history. `engine` holds the base; by default it is loaded."""

    def __init__(
        self, config: Config, history: History | None, engine: "Engine | None" = None, check: ChatCheck = bool
    ) -> None:
        self.base: dict[str, Any] = {"name": config.model.name, "revision": None, "dtype": config.model.dtype}
        self.fixed_skill: str | None = None  # replaces the history's skills
        self.close: Callable[[], object] = bool  # an engine that was given is its owner's to close
        if engine is None:
            spill_dir = Path() if history is None else history.path.parent
            engine, self.base = open_engine(replace(config, model=base_model(config, history)), spill_dir, check)
            self.close = getattr(engine, "close", bool)
        else:
            check(engine.chat)
        self.engine, self._skill, self.generation, self._history = engine, config.skill, 0, history
        if history is not None:
            self.base["fingerprint"] = engine.fingerprint()
            self.base["files"] = engine.chat.fingerprints | self.base.get("files", {})
        if history and history.origin and (part := _differing_part(recorded := history.origin.model, self.base)):
            self.close()
            raise EsoptError(
                f"{config.model.name} is not the base model of this run: its {part} from what the history was made "
                f"with, {recorded['name']} (revision {recorded['revision']})."
            )

    @property
    def skill(self) -> str:
        return self._skill if self.fixed_skill is None else self.fixed_skill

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
        self._skill = self._skill if record.skill is None else record.skill
        self.generation = record.generation

    def _load(self, snapshot: Snapshot) -> None:
        from esopt.runs.tensor_files import load_tensors

        assert self._history is not None
        path, what = self._history.weights_path(snapshot.generation), f"the weights of generation {snapshot.generation}"
        if not path.exists():
            raise EsoptError(f"Cannot load {what}: there is no {path}.")
        load_tensors(dict(self.model.named_parameters()), [path], what)
        if self.engine.fingerprint() != snapshot.fingerprint:
            raise EsoptError(f"{path} does not hold {what}: it is damaged, or from another run.")


def _differing_part(was: dict[str, Any], now: dict[str, Any]) -> str | None:
    if was["fingerprint"] != now["fingerprint"]:
        return "weights differ"
    files = was.get("files", {})
    return next((f"{part} differs" for part, found in now["files"].items() if files.get(part, found) != found), None)


def _pinned(model: ModelConfig, recorded: dict[str, Any]) -> ModelConfig:
    if model.dtype not in ("auto", recorded["dtype"]):
        raise EsoptError(
            f"The history was made in {recorded['dtype']}, so it cannot replay in model.dtype={model.dtype}."
        )
    revision = model.revision if model.name != recorded["name"] else recorded["revision"]
    return replace(model, dtype=recorded["dtype"], revision=revision)
