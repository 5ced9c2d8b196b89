"""What is run at each scale, as arguments of `esopt train`."""

from dataclasses import dataclass, field
from itertools import product

from esopt import is_read_by
from experiments.rehearsal.sizes import SUDOKU, shrunk
from experiments.settings import UNFILTERED, Settings
from experiments.sudoku.starting_model import Recipe

ES_METHODS = ("esopt", "vanilla_es", "esopt_sigma_to_zero")
RL_METHODS = ("ppo", "grpo_a", "grpo_b")
METHODS = ("base", *RL_METHODS, *ES_METHODS)


@dataclass(frozen=True)
class Study:
    models: tuple[str, ...]  # of Table 6. The first is that of everything else.
    seeds: tuple[int, ...]
    noises: tuple[str, ...]
    populations: tuple[int, ...]
    landscape_reach: float
    landscape_points: int  # a side
    landscape_episodes: int  # a point
    variance_episodes: int
    horizons: tuple[int, ...] = ()  # none: chosen by the starting model's success
    settings: Settings = field(default_factory=dict)  # over the paper's presets
    recipes: dict[str, Recipe] = field(default_factory=dict)  # for models that the experiment trains itself
    candidates: dict[str, list[Settings]] = field(default_factory=dict)  # for tuning; all ES methods take esopt's


def _grid(axes: dict[str, list[float]]) -> list[Settings]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


_RATES = _grid({"rl.learning_rate": [5e-5, 1e-4, 2e-4, 3e-4, 5e-4, 7e-4, 1e-3, 2e-3, 4e-3]})
_DESK = Study(
    models=("sudoku-64", "sudoku-32"),
    seeds=(0, 1, 2),
    noises=("shared", "independent"),
    populations=(8, 16),
    landscape_reach=0.03,
    landscape_points=11,
    landscape_episodes=96,
    variance_episodes=384,
    settings={
        "model.dtype": "float32",
        "task.size": 6,
        "task.puzzles": 512,
        "sampling.max_tokens": 2,
        **UNFILTERED,  # the paper's filters would hide the starting model's slips, and leave little to learn
        "eval.episodes": 512,
        "eval.every": 5,
        "log.episodes": 0,
        # As in the paper, ES plays four times as many episodes as GRPO, for equal FLOPs.
        "es.generations": 15,
        "es.batch": 12,
        "rl.generations": 15,
        "rl.batch": 12,
        "rl.minibatch": 128,
        "rl.gradient_checkpointing": False,
        "rl.keep": "last",
    },
    recipes={"sudoku-64": Recipe(64, 3, 4000, 200), "sudoku-32": Recipe(32, 3, 4000, 200)},
    candidates={
        "esopt": _grid({"es.sigma": [0.02, 0.04, 0.08], "es.alpha": [0.02, 0.04, 0.08]}),
        "grpo_a": _RATES,
        "grpo_b": _RATES,
        "ppo": _grid({"rl.learning_rate": [2e-4, 5e-4, 1e-3], "ppo.critic_learning_rate": [3e-4, 1e-3, 3e-3]}),
    },
)
_PAPER = Study(
    models=("Qwen/Qwen3.5-4B", "Qwen/Qwen3.5-9B"),
    seeds=(0,),
    noises=("independent",),
    populations=(8, 16),
    landscape_reach=0.005,
    landscape_points=31,
    landscape_episodes=32,
    variance_episodes=256,
    horizons=(5, 10, 15),
)
SCALES = {"desk": _DESK, "paper": _PAPER, "rehearsal": shrunk(_PAPER, SUDOKU)}
LARGE_BASE = "Qwen/Qwen3.5-27B"  # Table 1 scores it, untrained


def settings_of(study: Study, method: str, horizon: int, tuned: dict[str, Settings]) -> Settings:
    """A horizon that the paper lacks takes the sigmas of the next longer one that it has, or of its longest."""
    published = next((known for known in (5, 10) if horizon <= known), 15)
    preset = f"sudoku_{method}" if method in RL_METHODS else f"sudoku_h{published}"
    own = tuned.get("esopt" if method in ES_METHODS else method, {})
    settings: Settings = {"preset": preset, "task.horizon": horizon, **study.settings, **own}
    if "es.sigma" in own:
        settings["es.sigma_end"] = "null"  # a quarter of sigma, as in the paper
    elif method == "vanilla_es" and published == 15:
        settings["es.sigma"] = 5e-4
    if method in ES_METHODS[1:]:
        settings["es.sigma_end"] = "${es.sigma}" if method == "vanilla_es" else 0.0
    trainer = method.partition("_")[0] if method in RL_METHODS else "es"
    return {key: value for key, value in settings.items() if is_read_by(trainer, key)}
