"""From `method=NAME` to its trainer. ES is built in, and the others are found from the working directory."""

import sys
from importlib import import_module
from pathlib import Path

import yaml

from esopt.config import Config, validate
from esopt.engines.protocol import Engine
from esopt.errors import EsoptError
from esopt.tasks import Task
from esopt.training.evolution import EvolutionTrainer
from esopt.training.reporting import Summary
from esopt.training.trainer import Hook, Trainer


def train(config: Config, hook: Hook | None = None, engine: Engine | None = None, task: Task | None = None) -> Summary:
    """Train, or resume the run in `config.run_dir`. An `engine` or a `task` stands in for the one that it names."""
    validate(config)
    if config.method != "es" and (config.engine != "transformers" or config.workers > 1):
        raise EsoptError(
            f"method={config.method} needs engine=transformers and workers=1. For several GPUs, use accelerate launch."
        )
    trainer = EvolutionTrainer if config.method == "es" else _find(config.method)
    return trainer.train(config, hook, engine, task)


def _find(method: str) -> type[Trainer]:
    """The `_target_` of a member of the Hydra group `method`."""
    path = Path.cwd() / "configs" / "method" / f"{method}.yaml"
    if not path.is_file():
        raise EsoptError(f"method={method} needs the esopt checkout: run from its root. There is no {path}.")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        module, _, name = yaml.safe_load(path.read_bytes())["_target_"].rpartition(".")
    except (yaml.YAMLError, TypeError, KeyError) as error:
        raise EsoptError(f"{path} must name a trainer, as in `_target_: my_module.MyTrainer`.") from error
    try:
        return getattr(import_module(module), name)
    except ModuleNotFoundError as error:
        raise EsoptError(
            f"method={method} needs the module {error.name}. In the esopt checkout, run: pip install '.[baselines]'"
        ) from error
