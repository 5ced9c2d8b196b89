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
from esopt.es.strategy import ES, Member, Update, z_scores
from esopt.seeds import derive_seed
from esopt.text.thinking import final_answer

if TYPE_CHECKING:
    from esopt.commands.export import export
    from esopt.commands.probe import probe
    from esopt.config.compose import configure
    from esopt.engines.chat import Chat
    from esopt.engines.transformers import TransformersEngine
    from esopt.jobs.launcher import Launcher
    from esopt.rollout import Rollout, complete
    from esopt.runs.policy import load_engine
    from esopt.runs.tensor_files import load_tensors, save_tensors
    from esopt.sandbox import Sandbox
    from esopt.tasks import Problem, Task, make_task
    from esopt.tasks.base import UserCodeTask
    from esopt.tasks.episode import Episode
    from esopt.tasks.records import read_records
    from esopt.training.accounting import tally
    from esopt.training.evaluation import evaluate, playing
    from esopt.training.gradient import GradientTrainer
    from esopt.training.methods import train
    from esopt.training.reporting import Summary
    from esopt.training.trainer import Generation, Hook

# Imported on first use: environment workers import this package too, and need none of them.
_LAZY = {
    "Chat": "engines.chat",
    "Episode": "tasks.episode",
    "Generation": "training.trainer",
    "GradientTrainer": "training.gradient",
    "Hook": "training.trainer",
    "Problem": "tasks",
    "Rollout": "rollout",
    "Sandbox": "sandbox",
    "Summary": "training.reporting",
    "Task": "tasks",
    "TransformersEngine": "engines.transformers",
    "UserCodeTask": "tasks.base",
    "complete": "rollout",
    "configure": "config.compose",
    "evaluate": "training.evaluation",
    "export": "commands.export",
    "Launcher": "jobs.launcher",
    "load_engine": "runs.policy",
    "load_tensors": "runs.tensor_files",
    "make_task": "tasks",
    "playing": "training.evaluation",
    "probe": "commands.probe",
    "read_records": "tasks.records",
    "save_tensors": "runs.tensor_files",
    "tally": "training.accounting",
    "train": "training.methods",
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
