"""Full-parameter fine-tuning of LLM agents by evolution strategies. docs/python.md describes this API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from esopt.config import (
    BatchConfig,
    CluesConfig,
    Config,
    ESConfig,
    EvalConfig,
    GymConfig,
    LogConfig,
    ModelConfig,
    PromptsConfig,
    SamplingConfig,
    SudokuConfig,
)
from esopt.errors import EsoptError
from esopt.optimizer import ES, Member, Update

if TYPE_CHECKING:
    from esopt.chat import Chat
    from esopt.commands.export import export
    from esopt.commands.probe import probe
    from esopt.engines.transformers import TransformersEngine
    from esopt.evaluation import evaluate
    from esopt.loading import load_engine
    from esopt.overrides import configure
    from esopt.rollout import Rollout, complete
    from esopt.tasks import Problem, Task, make_task
    from esopt.training import Generation, train

# Imported on first use: environment workers import this package too, and need none of them.
_LAZY = {
    "Chat": "chat",
    "Generation": "training",
    "Problem": "tasks",
    "Rollout": "rollout",
    "Task": "tasks",
    "TransformersEngine": "engines.transformers",
    "complete": "rollout",
    "configure": "overrides",
    "evaluate": "evaluation",
    "export": "commands.export",
    "load_engine": "loading",
    "make_task": "tasks",
    "probe": "commands.probe",
    "train": "training",
}

__all__ = [
    "ES",
    "BatchConfig",
    "Chat",
    "CluesConfig",
    "Config",
    "ESConfig",
    "EsoptError",
    "EvalConfig",
    "Generation",
    "GymConfig",
    "LogConfig",
    "Member",
    "ModelConfig",
    "Problem",
    "PromptsConfig",
    "Rollout",
    "SamplingConfig",
    "SudokuConfig",
    "Task",
    "TransformersEngine",
    "Update",
    "complete",
    "configure",
    "evaluate",
    "export",
    "load_engine",
    "make_task",
    "probe",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'esopt' has no attribute {name!r}")
    return getattr(import_module(f"esopt.{_LAZY[name]}"), name)
