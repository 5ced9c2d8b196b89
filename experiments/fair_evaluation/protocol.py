"""What is run at each scale, as arguments of `esopt train`."""

from dataclasses import dataclass, replace

from experiments.training import Settings

METHODS = ("es", "grpo")


@dataclass(frozen=True)
class Scale:
    settings: Settings
    seeds: tuple[int, ...]
    horizon: int  # of the runs that are probed
    mixed: tuple[int, ...]  # the last is the long horizon
    candidates: dict[str, list[Settings]]  # by method: the best on validation problems is kept
    long_settings: Settings  # over `settings`, for the long horizon, alone and mixed


def _both(**settings: object) -> Settings:
    return {f"{section}.{key}": value for section in ("es", "rl") for key, value in settings.items()}


# ES has the quickstart's settings, which were tuned on validation problems. GRPO plays half as many episodes a
# generation, which is twice the FLOPs.
_DESK = Scale(
    settings={"preset": "quickstart", "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct", "model.dtype": "float32"}
    | {"eval.episodes": 96, "eval.every": 8, "log.episodes": 0, "rl.keep": "last", "rl.gradient_checkpointing": False}
    | _both(generations=24),
    seeds=(0, 1, 2),
    horizon=3,
    mixed=(1, 2, 4, 8),
    candidates={"grpo": [{"rl.learning_rate": rate} for rate in (3e-6, 1e-5, 3e-5)]},
    long_settings=_both(generations=12, batch=1) | {"eval.every": 6},
)
_SMOKE = replace(
    _DESK,
    settings=_DESK.settings | {"eval.episodes": 1, "es.population": 2, "rl.group": 2} | _both(generations=1, batch=1),
    seeds=(0,),
    horizon=2,
    mixed=(1, 2),
    candidates={},
    long_settings={},
)
# No paper has this experiment. These are the model, population and budget of the paper's Sudoku runs.
_PAPER = Scale(
    settings={"model.name": "Qwen/Qwen3.5-4B", "sampling.max_tokens": 8, "es.noise": "independent", "rl.keep": "last"},
    seeds=(0, 1, 2),
    horizon=15,
    mixed=(15, 30, 60, 120),
    candidates={
        "es": [{"es.sigma": sigma, "es.alpha": sigma / 2} for sigma in (5e-4, 1e-3, 2e-3)],
        "grpo": [{"rl.learning_rate": rate} for rate in (3e-7, 1e-6, 3e-6)],
    },
    long_settings=_both(batch=4),
)
SCALES = {"smoke": _SMOKE, "desk": _DESK, "paper": _PAPER}
