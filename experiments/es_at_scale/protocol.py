"""What is run for each table at each scale, as arguments of `esopt train`."""

from dataclasses import dataclass, field

from experiments.rehearsal.sizes import shrunk
from experiments.settings import ON_A_CPU, Settings

METHODS = ("es", "grpo")


@dataclass(frozen=True)
class Study:
    models: tuple[str, ...]
    seeds: tuple[int, ...]
    settings: Settings = field(default_factory=dict)  # over the preset that has the table's name
    swept: dict[str, list[Settings]] = field(default_factory=dict)  # by method: each is run and reported
    candidates: dict[str, list[Settings]] = field(default_factory=dict)  # by method: the best on validation is kept
    samples: int = 0  # replies to each held-out problem, for KL; 0: it is not measured


_PAPER = {
    "conciseness": Study(
        models=("Qwen/Qwen2.5-7B-Instruct",),
        seeds=(0, 1, 2, 3),
        swept={
            "es": [{"es.sigma": sigma, "es.alpha": sigma / 2} for sigma in (5e-4, 1e-3, 1.5e-3)],
            "grpo": [{"rl.kl": beta} for beta in (0.0, *(float(f"{100 ** (step / 9 - 1):.3g}") for step in range(10)))],
        },
        samples=20,
    ),
    "countdown": Study(
        models=(
            *(f"Qwen/Qwen2.5-{size}B-Instruct" for size in (0.5, 1.5, 3, 7)),
            *(f"meta-llama/Llama-{name}-Instruct" for name in ("3.2-1B", "3.2-3B", "3.1-8B")),
        ),
        seeds=(0,),
    ),
}

_SMALL = ("HuggingFaceTB/SmolLM2-135M-Instruct",)
_LEAN: Settings = ON_A_CPU | {"rl.gradient_checkpointing": False}
_DESK = {
    "conciseness": Study(
        models=_SMALL,
        seeds=(0,),
        settings=_LEAN
        | {
            "task.args.guided": True,
            "sampling.max_tokens": 12,
            "eval.every": 3,
            # ES plays four times as many episodes as GRPO, for equal FLOPs.
            "es.population": 16,
            "es.generations": 6,
            "rl.group": 4,
            "rl.generations": 6,
        },
        candidates={
            "es": [{"es.sigma": sigma, "es.alpha": 2 * sigma} for sigma in (3e-3, 5e-3)],
            "grpo": [{"rl.learning_rate": rate} for rate in (3e-5, 1e-4)],
        },
        swept={"grpo": [{"rl.kl": beta} for beta in (0.0167, 1.0)]},  # the paper's best, and its largest
        samples=4,
    ),
    "easy_countdown": Study(models=_SMALL, seeds=(0,), settings=_LEAN),
}
SCALES = {"desk": _DESK, "paper": _PAPER, "rehearsal": shrunk(_PAPER)}
