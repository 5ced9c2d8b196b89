"""The settings of evolution strategies."""

from dataclasses import dataclass, field
from typing import Any

from esopt.config.fields import checked, free, number, one_of, positive, text
from esopt.errors import EsoptError


def _is_selection(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return bool(items) and all(isinstance(item, str) and item for item in items)


@dataclass
class ESConfig:
    population: int = number(32, 2, 65_536)
    generations: int = free(number(100, 1))
    batch: int = number(32, 1, 65_536)  # problems a generation; every member plays each
    sigma: float = positive(1e-3)
    sigma_end: float | None = number(None, 0)  # None: a quarter of sigma
    alpha: float = number(5e-4, 0)
    noise: str = one_of("low_rank", "shared", "independent")
    common_sampling: bool = True  # members sample a problem with one seed, so only their weights set them apart
    alpha_decay: float = number(0.0, 0, 1)  # the share of alpha that is gone by the last generation
    rank: int = number(1, 1, 64)  # of a member's `low_rank` noise on each matrix
    focus: int = number(0, 0, 256)  # the input directions of each matrix that `low_rank` noise reads; 0: all
    shaping: str = text("z_score", "code")  # or rank, or module:function
    mirrored: bool = False  # members come in pairs of opposite sign
    anchor: float = number(0.0, 0, 1)  # the share of the way back to the base weights, in each generation
    parameters: Any = checked("auto", _is_selection, "auto, all, matrices, or a list of glob patterns")
    strategy: str | None = text(None, "code")  # module:Class, in place of `ES`
    args: dict[str, Any] = field(default_factory=dict)  # for that class to read

    @property
    def tensors(self) -> str | tuple[str, ...]:
        """`parameters`, as a member holds it. Until an engine has settled `auto`, that is all of them."""
        if self.parameters in ("auto", "all", "matrices"):
            return "matrices" if self.parameters == "matrices" else "all"
        return (self.parameters,) if isinstance(self.parameters, str) else tuple(self.parameters)

    @property
    def decays(self) -> bool:
        return self.sigma_end != self.sigma or self.alpha_decay > 0

    def check(self) -> None:
        if self.mirrored and self.population % 2:
            raise EsoptError(f"es.mirrored makes pairs, so es.population must be even, not {self.population}.")
        if self.shaping not in ("z_score", "rank") and ":" not in self.shaping:
            raise EsoptError(f"es.shaping must be z_score, rank or my_module:function, not {self.shaping!r}.")
        if self.rank > 1 and self.noise != "low_rank":
            raise EsoptError(f"es.rank is for es.noise=low_rank, and the noise is {self.noise}.")
        if self.focus and self.noise != "low_rank":
            raise EsoptError(f"es.focus is for es.noise=low_rank, and the noise is {self.noise}.")
        if self.args and not self.strategy:
            raise EsoptError("es.args is read only by a strategy of your own. Name that in es.strategy.")
