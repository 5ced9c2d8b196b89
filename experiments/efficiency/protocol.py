"""What is timed at each scale."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from experiments.efficiency.scripts import Script, fresh_prompts, math_like, sudoku
from experiments.rehearsal.sizes import TIMINGS, shrunk

USUAL = ("reference", "shared", "low_rank", "independent", "inference")
WITHOUT_GRADIENTS, WITH_GRADIENTS = ("inference", "low_rank", "shared", "independent"), ("grpo", "ppo")


@dataclass(frozen=True)
class Workload:
    model: str
    members: int
    problems: int
    script: Script | None  # None: a generation of the quickstart itself, or of `latency`
    contenders: tuple[str, ...] = USUAL
    rows: int = 256
    # A contender may be timed on this many members, and its seconds and tokens scaled to all.
    timed_members: dict[str, int] = field(default_factory=dict)
    warm_up: Script | None = None  # a generation before the timed one, for compiling and allocating
    shorter: Script | None = None  # the script with shorter replies: the difference in time is decode steps
    cold: bool = False  # starts with no compiled kernels on disk
    dtype: str = "float32"  # on a CPU; a GPU has bfloat16
    latency: float | None = None  # the seconds of a step in `SlowEnv`
    memory_gb: float | None = None  # the card that it is held to
    cache_gb: float | None = None  # a cache to fill, so that all its rows decode together
    max_tokens: int = 4096  # these two cut a script short
    max_turns: int | None = None


def _short(reply: int, turns: int = 1, prompt_words: int = 16) -> Script:
    return partial(fresh_prompts, prompt_words=prompt_words, reply=reply, turns=turns)


def _scaling(base: Workload, turns: int, reply: int) -> dict[str, Workload]:
    return {
        "scaling": replace(base, script=_short(reply, turns)),
        "scaling_members_x10": replace(base, script=_short(reply, turns), members=10 * base.members),
        "scaling_problems_x10": replace(base, script=_short(reply, turns), problems=10 * base.problems),
        "scaling_turns_x10": replace(base, script=_short(reply, 10 * turns)),
    }


def _sudoku(members: int, problems: int, contenders: tuple[str, ...], model: str = "4B", **game: Any) -> Workload:
    script, timed = partial(sudoku, **game), {"reference": 2, "independent": 4, "plain": 4}
    return Workload(model, members, problems, script, contenders, 256, timed, warm_up=partial(script, turns=1))


def _decode(members: int, problems: int) -> Workload:
    """The 64 steps by which the scripts differ have contexts of 90 to 154 tokens."""
    short, long = (_short(reply, prompt_words=74) for reply in (8, 72))
    timed = {"reference": 2, "independent": 2}
    return Workload(
        "4B", members, problems, long, (*USUAL, "plain"), 256, timed, warm_up=long, shorter=short, cache_gb=45
    )


def _math(longest: int, contenders: tuple[str, ...]) -> Workload:
    script, timed = partial(math_like, longest=longest), {"reference": 2, "independent": 2}
    return Workload("4B", 16, 16, script, contenders, 256, timed, warm_up=partial(math_like, longest=4))


def _memory(model: str, members: int, problems: int, contenders: tuple[str, ...]) -> Workload:
    """One Sudoku turn. For GRPO and PPO the members are a group's episodes."""
    script = partial(sudoku, turns=1)
    warm_up = script if model.startswith("4B") else _short(2, prompt_words=2)  # a GPU compiles for each size
    return Workload(model, members, problems, script, contenders, warm_up=warm_up)


def _latency(model: str, seconds: float) -> Workload:
    return Workload(model, 16, 2, None, ("shared", "grpo"), latency=seconds)


SCALES: dict[str, dict[str, Workload]] = {
    "desk": {
        "decode_16x2": Workload("SmolLM2-135M", 16, 2, _short(32)),
        "decode_16x2_bfloat16": Workload(
            "SmolLM2-135M", 16, 2, _short(32), ("shared", "low_rank", "inference"), warm_up=_short(32), dtype="bfloat16"
        ),
        "quickstart": Workload("SmolLM2-135M", 0, 0, None),
        **_scaling(Workload("SmolLM2-135M", 16, 2, None, ("shared",), rows=32), turns=1, reply=4),
        "memory": _memory("SmolLM2-135M", 4, 2, WITHOUT_GRADIENTS + WITH_GRADIENTS),
        # With 86% of moves right, a tenth of the games are won, as by the paper's base model.
        "sudoku_slips": _sudoku(2, 32, ("shared",), "tiny", slips=0.14),
        "sudoku_slips_end_early": _sudoku(2, 32, ("shared",), "tiny", slips=0.14, end_early=True),
        **{f"latency_{seconds}": _latency("SmolLM2-135M", seconds) for seconds in (0, 0.5, 1, 2)},
    },
    "paper": {
        "sudoku": _sudoku(32, 32, (*USUAL, "plain")),
        "sudoku_12gb": replace(_sudoku(32, 32, ("low_rank",)), memory_gb=12),
        "sudoku_static_first": _sudoku(32, 32, USUAL, static_first=True),
        **{f"decode_{g}x{b}": _decode(g, b) for g, b in ((16, 16), (16, 4), (10, 1))},
        "math": _math(4096, ("low_rank", "shared")),
        "math_part": _math(256, USUAL),
        "math_part_24gb": replace(_math(256, ("low_rank",)), memory_gb=24),
        "27B": _sudoku(8, 4, ("low_rank", "shared", "inference"), model="27B"),
        "memory": _memory("4B", 8, 8, WITHOUT_GRADIENTS),
        **{f"memory_{n}_layers": _memory(f"4B-{n}-layers", 8, 8, WITH_GRADIENTS) for n in (4, 8)},
        "cold_start": Workload("4B", 16, 4, _short(8), ("shared",), warm_up=_short(8), cold=True),
        **_scaling(Workload("4B", 64, 4, None, ("shared",), warm_up=_short(8)), turns=2, reply=8),
    },
}
SCALES["rehearsal"] = shrunk(SCALES["paper"], TIMINGS)
