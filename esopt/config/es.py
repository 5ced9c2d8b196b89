"""The settings of evolution strategies."""

from dataclasses import dataclass

from esopt.config.fields import number, one_of, positive


@dataclass
class ESConfig:
    population: int = number(32, 2, 65_536)
    generations: int = number(100, 1)
    batch: int = number(32, 1, 65_536)  # problems a generation; every member plays each
    sigma: float = positive(1e-3)
    sigma_end: float | None = number(None, 0)  # None: a quarter of sigma
    alpha: float = number(5e-4, 0)
    noise: str = one_of("shared", "independent")
    common_sampling: bool = True  # members sample a problem with one seed, so only their weights set them apart
