"""From settings to the trainer that they name."""

from importlib import import_module

from esopt.config import Config, validate
from esopt.engines import Engine
from esopt.errors import EsoptError
from esopt.tasks import Task
from esopt.training.hooks import Hook
from esopt.training.reporting import Summary


def train(config: Config, hook: Hook | None = None, engine: Engine | None = None, task: Task | None = None) -> Summary:
    """Train, or resume the run in `config.run_dir`. An `engine` or a `task` stands in for the one that it names."""
    validate(config)
    module, _, name = config.trainer.rpartition(":")
    try:
        trainer = getattr(import_module(module), name)
    except ModuleNotFoundError as error:
        raise EsoptError(f"method={config.method} needs the module {error.name}. {config.how_to_install}") from error
    return trainer.train(config, hook, engine, task)
