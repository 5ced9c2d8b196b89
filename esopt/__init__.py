"""Full-parameter fine-tuning of LLM agents by evolution strategies. docs/python.md describes this API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from esopt.config import (
    BatchConfig,
    CluesConfig,
    Config,
    CustomConfig,
    ESConfig,
    EvalConfig,
    EvolvingConfig,
    GymConfig,
    LogConfig,
    ModelConfig,
    PPOConfig,
    PromptsConfig,
    RLConfig,
    SamplingConfig,
    SudokuConfig,
)
from esopt.errors import EsoptError
from esopt.optimizer import ES, Member, Update, z_scores
from esopt.seeds import derive_seed
from esopt.thinking import final_answer

if TYPE_CHECKING:
    from esopt.accounting import tally
    from esopt.chat import Chat
    from esopt.commands.export import export
    from esopt.commands.probe import probe
    from esopt.engines.transformers import TransformersEngine
    from esopt.episode import Episode
    from esopt.evaluation import evaluate, playing
    from esopt.launching import Launcher
    from esopt.loading import load_engine
    from esopt.methods import train
    from esopt.methods.gradient import GradientTrainer
    from esopt.overrides import configure
    from esopt.reporting import Summary
    from esopt.rollout import Rollout, complete
    from esopt.sandbox import Sandbox
    from esopt.tasks import Problem, Task, make_task
    from esopt.tasks.base import UserCodeTask
    from esopt.tasks.records import read_records
    from esopt.tensor_files import load_tensors, save_tensors
    from esopt.training import Generation, Hook

# Imported on first use: environment workers import this package too, and need none of them.
_LAZY = {
    "Chat": "chat",
    "Episode": "episode",
    "Generation": "training",
    "GradientTrainer": "methods.gradient",
    "Hook": "training",
    "Problem": "tasks",
    "Rollout": "rollout",
    "Sandbox": "sandbox",
    "Summary": "reporting",
    "Task": "tasks",
    "TransformersEngine": "engines.transformers",
    "UserCodeTask": "tasks.base",
    "complete": "rollout",
    "configure": "overrides",
    "evaluate": "evaluation",
    "export": "commands.export",
    "Launcher": "launching",
    "load_engine": "loading",
    "load_tensors": "tensor_files",
    "make_task": "tasks",
    "playing": "evaluation",
    "probe": "commands.probe",
    "read_records": "tasks.records",
    "save_tensors": "tensor_files",
    "tally": "accounting",
    "train": "methods",
}

__all__ = [
    "ES",
    "BatchConfig",
    "Chat",
    "CluesConfig",
    "Config",
    "CustomConfig",
    "ESConfig",
    "Episode",
    "EsoptError",
    "EvalConfig",
    "EvolvingConfig",
    "Generation",
    "GradientTrainer",
    "GymConfig",
    "Hook",
    "Launcher",
    "LogConfig",
    "Member",
    "ModelConfig",
    "PPOConfig",
    "Problem",
    "PromptsConfig",
    "RLConfig",
    "Rollout",
    "SamplingConfig",
    "Sandbox",
    "SudokuConfig",
    "Summary",
    "Task",
    "TransformersEngine",
    "Update",
    "UserCodeTask",
    "complete",
    "configure",
    "derive_seed",
    "evaluate",
    "export",
    "final_answer",
    "load_engine",
    "load_tensors",
    "make_task",
    "playing",
    "probe",
    "read_records",
    "save_tensors",
    "tally",
    "train",
    "z_scores",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'esopt' has no attribute {name!r}")
    return getattr(import_module(f"esopt.{_LAZY[name]}"), name)
