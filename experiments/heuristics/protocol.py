"""What is run at each scale."""

from dataclasses import dataclass, replace
from itertools import product

from esopt import SamplingConfig
from experiments.heuristics.problem import BUILT_IN
from experiments.heuristics.settings import METHODS, Settings
from experiments.rehearsal.sizes import SEARCHES, shrunk

MATCHED = ("sample", "sample_es", "eoh", "eoh_es")
ONE_LINE = "```python\nimport numpy as np\n\ndef {}:\n    return"


@dataclass(frozen=True)
class Block:
    """Every combination of these is a search."""

    problems: tuple[str, ...]
    methods: tuple[str, ...]
    budgets: tuple[int, ...]
    seeds: tuple[int, ...] = (0, 1, 2)


@dataclass(frozen=True)
class Study:
    settings: Settings
    blocks: tuple[Block, ...]

    def searches(self) -> list[Settings]:
        """Seed by seed, so that matched methods finish together. Those without ES do not depend on its settings."""
        plain = replace(self.settings, sigma=0, alpha=0, noise="")
        keys = (key for b in self.blocks for key in product(b.seeds, b.problems, b.budgets, b.methods))
        return [
            replace(base, problem=problem, method=method, budget=budget, seed=seed)
            for seed, problem, budget, method in dict.fromkeys(keys)
            for base in [self.settings if METHODS[method].perturbs else plain]
        ]


_DESK = Settings(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    population=4,
    sigma=3e-3,  # this and alpha are about half of what suits the much shorter replies of `clues`
    alpha=5e-3,
    noise="shared",
    sampling=SamplingConfig(max_tokens=24, temperature=1.0, top_p=0.98, top_k=20, stop=["\n"]),
    prefix=ONE_LINE,  # given the signature alone, this model spends its tokens on a docstring
    seconds=2,
)
_PAPER = Study(
    Settings(),
    (
        Block(BUILT_IN, MATCHED, (1000, 2000)),  # Tables 5 and 15
        Block(("tsp", "kp"), ("eoh_noise_only", "eoh_constant_sigma"), (1000,)),  # Table 16
        Block(("tsp",), ("eoh_cool", "eoh_hot"), (1000,)),  # Table 17
        Block(("tsp", "kp"), ("eoh", "eoh_es"), (1000,), tuple(range(20))),  # Table 18
    ),
)
SCALES = {
    "desk": Study(_DESK, (Block(("asp",), MATCHED, (48,)),)),
    "paper": _PAPER,
    "rehearsal": shrunk(_PAPER, SEARCHES),
}
