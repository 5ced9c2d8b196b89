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
    """The number of members, or perturbed copies of the model, in each generation."""
    generations: int = free(number(100, 1))
    """The number of updates."""
    batch: int = number(32, 1, 65_536)
    """The number of problems in each generation. Every member plays all of them."""
    sigma: float = positive(1e-3)
    """The standard deviation of the noise in the first generation."""
    sigma_end: float | None = number(None, 0)
    """Sigma in the last generation of its cosine schedule. The default is a quarter of `es.sigma`."""
    alpha: float = number(5e-4, 0)
    """The learning rate."""
    noise: str = one_of("low_rank", "shared", "independent")
    """`low_rank` is the fastest, `independent` is the paper's, and `shared` is dense noise that can be batched."""
    common_sampling: bool = True
    """Whether all members sample a problem with the same seed, so that only their weights differ."""
    alpha_decay: float = number(0.0, 0, 1)
    """The fraction of alpha that a cosine schedule removes by the last generation."""
    rank: int = number(1, 1, 64)
    """The rank of a member's `low_rank` noise on each matrix, up to 64."""
    focus: int = number(0, 0, 256)
    """If above 0, `low_rank` noise is restricted to this many input directions of each matrix, which reduces
    forgetting."""
    shaping: str = text("z_score", "code")
    """How rewards become coefficients of the update: `z_score`, `rank`, or your own `module:function`."""
    mirrored: bool = False
    """Whether members come in antithetic pairs, which have opposite noise."""
    anchor: float = number(0.0, 0, 1)
    """In each generation, the weights move this fraction of the way back to the base model."""
    parameters: Any = checked("auto", _is_selection, "auto, all, matrices, or a list of glob patterns")
    """The tensors to train: `all`, the layers' `matrices`, or a list of glob patterns. `auto` takes all that the engine
    can batch."""
    strategy: str | None = text(None, "code")
    """A strategy of your own, given as `module:Class`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Settings for that strategy, given as `es.args.NAME=value`."""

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
            raise EsoptError(f"es.rank needs es.noise=low_rank, but es.noise is {self.noise}.")
        if self.focus and self.noise != "low_rank":
            raise EsoptError(f"es.focus needs es.noise=low_rank, but es.noise is {self.noise}.")
        if self.args and not self.strategy:
            raise EsoptError("es.args is read only by a strategy of your own. Name your class in es.strategy.")
