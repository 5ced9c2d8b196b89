"""The settings that say how a run is evaluated, when it stops early, and where it is logged."""

from dataclasses import dataclass
from typing import Any

from esopt.config.fields import checked, number, one_of, positive, text

DASHBOARDS = ("tensorboard", "wandb", "trackio")


def _as_list(value: Any) -> list[Any]:
    return [] if value in (None, "none") else list(value) if isinstance(value, list | tuple) else [value]


@dataclass
class EvalConfig:
    episodes: int | None = number(None, 1, 1_000_000)
    """The number of episodes in an evaluation. By default each problem is played once, or 256 if they are endless."""
    every: int = number(10, 0)
    """The number of generations between evaluations. With 0, the model is evaluated only before and after training."""
    split: str = one_of("eval", "validation")
    """The held-out problems that the model is evaluated on. Use `validation` while you tune."""
    patience: int | None = number(None, 1)
    """Training stops early once this many evaluations in a row have not improved the reward on validation problems."""
    stop_after_hours: float | None = positive(None)
    """Training stops early once the generations have taken this many hours in all, not counting evaluation."""


@dataclass
class LogConfig:
    episodes: int = number(4, -1)
    """The number of episodes that are saved from each generation and evaluation. With -1, all are saved unabridged."""
    report_to: Any = checked(
        "none",
        lambda value: all(name in DASHBOARDS for name in _as_list(value)),
        f"none, {', '.join(DASHBOARDS)}, or a list such as [tensorboard,wandb]",
    )
    """The dashboard that metrics are sent to: `tensorboard`, `wandb`, `trackio`, or a list of them."""
    project: str = text("esopt")
    """The project under which Weights & Biases or Trackio files the run."""

    @property
    def dashboards(self) -> list[str]:
        return list(dict.fromkeys(_as_list(self.report_to)))
