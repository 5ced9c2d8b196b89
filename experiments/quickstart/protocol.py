"""What is run for each table at each scale, as arguments of `esopt train`."""

from dataclasses import dataclass

from experiments.rehearsal.sizes import shrunk
from experiments.settings import TUNING_SEED, VALIDATION, Settings


@dataclass(frozen=True)
class Contender:
    settings: Settings
    seeds: int
    every: int = 0  # in the race: the generations between two points of its curve
    commit: str = ""  # in the race: a release, which runs in place of this checkout


FIRST_SEED = {"race": 0, "tuning": TUNING_SEED, "defaults": TUNING_SEED}

# The race runs the quickstart's preset. The other tables spell it out, since it was chosen from them.
_RACE = {
    "es": Contender({}, 5, every=16),
    "grpo": Contender({"method": "grpo", "eval.every": 2, "rl.keep": "last"}, 3),
    "es_focus": Contender({"es.focus": 16}, 1),
    "es_0.1": Contender({}, 1, commit="b4bd274"),
}

_TUNED: Settings = VALIDATION | {"model.dtype": "bfloat16", "eval.episodes": 128, "eval.every": 0}
_CLUES: Settings = {"preset": "null", "sampling.max_tokens": 4, "sampling.temperature": 0.0} | _TUNED


def _steps(sigma: float, alpha: float, decay: float = 0.0) -> Settings:
    return {"es.sigma": sigma, "es.sigma_end": sigma, "es.alpha": alpha, "es.alpha_decay": decay}


def _split(population: int, batch: int, generations: int) -> Settings:
    return {"es.population": population, "es.batch": batch, "es.generations": generations}


def _grpo(rate: float, group: int, batch: int, generations: int) -> Settings:
    sizes = {"rl.group": group, "rl.batch": batch, "rl.generations": generations}
    lean = {"rl.kl": 0.0, "rl.gradient_checkpointing": False, "rl.keep": "last"}
    return _CLUES | {"method": "grpo", "rl.learning_rate": rate} | sizes | lean


_ES = _CLUES | {"es.noise": "low_rank", "es.parameters": "matrices"} | _split(16, 2, 46) | _steps(8e-3, 1.2e-2, 0.9)
_GRPO_AGAIN = _grpo(1e-4, 8, 2, 4) | {"rl.minibatch": 24, "model.dtype": "float32"}
_TUNING = {
    "es_steady_alpha": Contender(_ES | _steps(8e-3, 1.2e-2), 1),
    "es_smaller_alpha": Contender(_ES, 1),
    "es_falling_alpha": Contender(_ES | _steps(8e-3, 2e-2, 0.9), 1),
    "es_larger_alpha": Contender(_ES | _steps(8e-3, 3e-2, 0.9), 1),
    "es_larger_sigma": Contender(_ES | _steps(1.1e-2, 2e-2, 0.9), 1),
    "es_8_members": Contender(_ES | _split(8, 2, 80) | _steps(8e-3, 8e-3, 0.9), 1),
    "es_8_members_4_problems": Contender(_ES | _split(8, 4, 52), 1),
    "es_mirrored": Contender(_ES | {"es.mirrored": True}, 1),
    "grpo_1e-5": Contender(_grpo(1e-5, 8, 2, 4), 1),
    "grpo_3e-5": Contender(_grpo(3e-5, 8, 2, 4), 1),
    "grpo_1e-4": Contender(_grpo(1e-4, 8, 2, 4), 1),
    "grpo_2e-4": Contender(_grpo(2e-4, 8, 2, 4), 1),
    "grpo_groups_of_4": Contender(_grpo(1e-4, 4, 4, 4), 1),
    "grpo_8_episodes": Contender(_grpo(1e-4, 4, 2, 6), 1),
    "grpo_temperature_0.7": Contender(_grpo(1e-4, 8, 2, 4) | {"rl.temperature": 0.7}, 1),
    "grpo_2_steps": Contender(_grpo(1e-4, 8, 2, 4) | {"rl.minibatch": 24}, 1),
    "grpo_2_steps_float32": Contender(_GRPO_AGAIN, 2),
    "grpo_2_steps_temperature_0.7_float32": Contender(_GRPO_AGAIN | {"rl.temperature": 0.7}, 2),
}

_SHORT_RUNS: dict[str, Settings] = {
    "clues": _CLUES | {"task.horizon": 1, "eval.episodes": 96} | _split(8, 6, 6) | _steps(5.5e-3, 6e-3),
    "easy_countdown": _TUNED | {"preset": "easy_countdown", "eval.episodes": 64} | _split(12, 4, 8),
    "conciseness": _TUNED
    | {"preset": "conciseness", "task.args.guided": True, "sampling.max_tokens": 12, "eval.episodes": 8}
    | _split(12, 2, 5)
    | _steps(5e-3, 1e-2),
}
_DEFAULTS = {
    f"{task}_{size}_{noise}": Contender(
        settings
        | {"model.name": f"HuggingFaceTB/SmolLM2-{size}-Instruct", "model.dtype": "float32", "es.noise": noise},
        seeds,
    )
    for size, seeds in (("135M", 3), ("360M", 1))
    for task, settings in _SHORT_RUNS.items()
    for noise in ("low_rank", "shared")
}

_DESK = {"race": _RACE, "tuning": _TUNING, "defaults": _DEFAULTS}
SCALES = {"desk": _DESK, "rehearsal": shrunk({table: dict([*own.items()][:2]) for table, own in _DESK.items()})}
