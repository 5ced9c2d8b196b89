"""What is run at each scale, as arguments of `esopt train`."""

from dataclasses import dataclass

from experiments.rehearsal.sizes import shrunk
from experiments.settings import ON_A_CPU, Settings

METHODS = ("es", "grpo")


@dataclass(frozen=True)
class Study:
    settings: Settings
    seeds: tuple[int, ...]
    horizon: int  # of the runs that are probed
    mixed: tuple[int, ...]  # the last is the long horizon
    candidates: dict[str, list[Settings]]  # by method: the best on validation problems is kept
    long_settings: Settings  # over `settings`, for the long horizon, alone and mixed
    tuning_settings: Settings  # over `settings`, for the candidates
    checks: int  # evaluations in the course of a run


def _both(**settings: object) -> Settings:
    return {f"{section}.{key}": value for section in ("es", "rl") for key, value in settings.items()}


def _equal_flops(generations: int) -> Settings:
    """A generation of GRPO has half the episodes of ES's, and twice the estimated FLOPs."""
    return {"es.generations": generations, "rl.generations": generations // 2}


# These settings of ES were tuned on validation problems.
_DESK = Study(
    settings=ON_A_CPU
    | {"model.name": "HuggingFaceTB/SmolLM2-135M-Instruct", "sampling.max_tokens": 4, "sampling.temperature": 0.0}
    | {"es.population": 16, "es.sigma": 5.5e-3, "es.sigma_end": 5.5e-3, "es.alpha": 8.5e-3, "rl.learning_rate": 1e-5}
    | _both(batch=2)
    | {"preset": "null", "eval.every": 0}
    | {"eval.episodes": 96, "log.episodes": 0, "rl.keep": "last", "rl.gradient_checkpointing": False}
    | _equal_flops(24),
    seeds=(0, 1, 2),
    horizon=3,
    mixed=(1, 2, 4, 8),
    candidates={"grpo": [{"rl.learning_rate": rate} for rate in (1e-5, 3e-5, 1e-4, 3e-4)]},
    long_settings=_equal_flops(12) | _both(batch=1),
    tuning_settings=_equal_flops(12),
    checks=3,
)
# No paper has this experiment. These are the model, population and budget of the paper's Sudoku runs.
_PAPER = Study(
    settings={"model.name": "Qwen/Qwen3.5-4B", "sampling.max_tokens": 8, "es.noise": "independent", "rl.keep": "last"}
    | {"preset": "null"}
    | _both(generations=100),
    seeds=(0, 1, 2),
    horizon=15,
    mixed=(15, 30, 60, 120),
    candidates={
        "es": [{"es.sigma": sigma, "es.alpha": sigma / 2} for sigma in (5e-4, 1e-3, 2e-3)],
        "grpo": [{"rl.learning_rate": rate} for rate in (3e-7, 1e-6, 3e-6)],
    },
    long_settings=_both(batch=4),
    tuning_settings={},
    checks=10,
)
SCALES = {"desk": _DESK, "paper": _PAPER, "rehearsal": shrunk(_PAPER)}
