"""Sends a run's metrics to TensorBoard, Weights & Biases and Trackio, with the generation as the step.

A dashboard is a context manager that yields a function of a generation and its metrics.
"""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from esopt.config import Config
from esopt.config.stored import shareable
from esopt.errors import EsoptError
from esopt.io import write_whole

log = logging.getLogger(__name__)

Metrics = dict[str, float]
Send = Callable[[int, Metrics], object]

PROGRESS = "dashboards.json"  # the run's id, and for each dashboard the generation that it gets next


class DashboardRun(NamedTuple):
    folder: Path
    id: str
    project: str
    settings: dict[str, Any]
    next_generation: int


@contextmanager
def _tensorboard(run: DashboardRun) -> Iterator[Send]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(run.folder / "tensorboard", purge_step=run.next_generation) as writer:

        def send(generation: int, metrics: Metrics) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, generation)
            writer.flush()

        yield send


@contextmanager
def _wandb(run: DashboardRun) -> Iterator[Send]:
    import wandb

    named: dict[str, Any] = {"project": run.project, "name": run.folder.name, "id": run.id, "config": run.settings}
    try:
        opened = wandb.init(**named, dir=run.folder, resume="allow", reinit="create_new")
    except wandb.Error as error:
        raise EsoptError(
            f"Cannot report to wandb: {error}\nTo log without a connection, set WANDB_MODE=offline."
        ) from error
    with opened:
        yield lambda generation, metrics: opened.log(metrics, step=generation, commit=True)


@contextmanager
def _trackio(run: DashboardRun) -> Iterator[Send]:
    import trackio

    # Trackio resumes a run by its name. In a notebook, `embed` would start a server, which Colab makes public.
    opened = trackio.init(run.project, f"{run.folder.name}-{run.id}", config=run.settings, resume="allow", embed=False)
    try:
        yield lambda generation, metrics: opened.log(metrics, step=generation)
    finally:
        trackio.finish()


OPENERS = {"tensorboard": _tensorboard, "wandb": _wandb, "trackio": _trackio}


def check_installed(names: list[str]) -> None:
    for name in names:
        if not find_spec(name):
            raise EsoptError(f"log.report_to={name} needs that package: pip install {name}")


class Dashboards(ExitStack):
    """Keeps count of what each was sent, so that a resumed run goes on from there and a new dashboard catches up."""

    def __init__(self, folder: Path, config: Config) -> None:
        super().__init__()
        self._folder, self._config = folder.resolve(), config
        self._opened: dict[str, Send] = {}
        self._id, self._next = uuid4().hex[:8], dict[str, int]()
        if config.log.dashboards and (path := folder / PROGRESS).exists():
            try:
                stored = json.loads(path.read_bytes())
                self._id, self._next = str(stored["id"]), {key: int(value) for key, value in stored["next"].items()}
            except (ValueError, TypeError, KeyError, AttributeError):
                log.warning(f"{path} is damaged, so the dashboards get all generations again, as a new run.")

    def publish(self, count: int, metrics_of: Callable[[int], Metrics]) -> None:
        """Send those of the first `count` generations, from 0, that a dashboard does not have."""
        for name in self._config.log.dashboards:
            key = f"{name}/{self._config.log.project}"
            self._next[key] = min(self._next.get(key, 0), count)  # a history may have been restored from a backup
            for generation in range(self._next[key], count):
                if name not in self._opened:
                    self._save()
                    settings = shareable(self._config.in_use())
                    run = DashboardRun(self._folder, self._id, self._config.log.project, settings, generation)
                    self._opened[name] = self.enter_context(OPENERS[name](run))
                self._opened[name](generation, metrics_of(generation))
                self._next[key] = generation + 1
            self._save()

    def _save(self) -> None:
        write_whole(self._folder / PROGRESS, json.dumps({"id": self._id, "next": self._next}))
