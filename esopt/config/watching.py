"""The settings that say how a run is evaluated and logged."""

from dataclasses import dataclass

from esopt.config.fields import number, one_of


@dataclass
class EvalConfig:
    episodes: int | None = number(None, 1, 1_000_000)  # None: each problem once, or 256 if they are endless
    every: int = number(10, 0)  # 0: only before and after training
    split: str = one_of("eval", "validation")


@dataclass
class LogConfig:
    episodes: int = number(4, -1)  # kept from each generation and evaluation; -1: all, unabridged
    tensorboard: bool = False
