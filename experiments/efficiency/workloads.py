"""What is timed at each scale."""

from dataclasses import dataclass, field, replace
from functools import partial

from experiments.efficiency.contenders import CONTENDERS
from experiments.efficiency.scripts import Script, fresh_prompts, math_like, sudoku


@dataclass(frozen=True)
class Workload:
    model: str
    members: int
    problems: int
    script: Script | None  # None: a generation of the quickstart itself
    contenders: tuple[str, ...] = CONTENDERS
    rows: int = 256
    # A contender that runs members one by one may be timed on this many, and its seconds scaled to all.
    timed_members: dict[str, int] = field(default_factory=dict)
    warm_up: bool = False  # time the second generation; the first, which compiles kernels, is reported beside it


def _short(reply: int, turns: int = 1, prompt_words: int = 16) -> Script:
    return partial(fresh_prompts, prompt_words=prompt_words, reply=reply, turns=turns)


def _scaling(base: Workload, turns: int, reply: int) -> dict[str, Workload]:
    return {
        "scaling": replace(base, script=_short(reply, turns)),
        "scaling_members_x10": replace(base, script=_short(reply, turns), members=10 * base.members),
        "scaling_problems_x10": replace(base, script=_short(reply, turns), problems=10 * base.problems),
        "scaling_turns_x10": replace(base, script=_short(reply, 10 * turns)),
    }


def _on_gpu(members: int, problems: int, script: Script, timed: int = 2, model: str = "4B") -> Workload:
    return Workload(
        model, members, problems, script, timed_members=dict.fromkeys(("reference", "independent"), timed), warm_up=True
    )


SCALES: dict[str, dict[str, Workload]] = {
    "smoke": {
        "sudoku": Workload("tiny", 3, 1, partial(sudoku, static_first=True), timed_members={"reference": 2}),
        "math": Workload("tiny", 2, 2, partial(math_like, longest=16), ("reference", "shared"), warm_up=True),
    },
    "desk": {
        "decode_16x2": Workload("SmolLM2-135M", 16, 2, _short(32)),
        "quickstart": Workload("SmolLM2-135M", 0, 0, None),
        **_scaling(Workload("SmolLM2-135M", 16, 2, None, ("shared",), rows=32), turns=1, reply=4),
    },
    "paper": {
        "sudoku": _on_gpu(32, 32, sudoku, timed=4),
        "sudoku_static_first": _on_gpu(32, 32, partial(sudoku, static_first=True), timed=4),
        # A decode step is the difference between the two reply lengths, over 64. The context averages 128 tokens.
        **{
            f"decode_{members}x{problems}_{reply}": _on_gpu(members, problems, _short(reply, prompt_words=80))
            for members, problems in ((16, 16), (16, 4), (10, 1))
            for reply in (8, 72)
        },
        "math": replace(_on_gpu(16, 16, math_like), warm_up=False, contenders=("shared", "inference")),
        "math_part": replace(_on_gpu(16, 16, partial(math_like, longest=512)), warm_up=False),
        "27B": replace(_on_gpu(8, 8, sudoku, model="27B"), contenders=("shared", "inference"), warm_up=False),
        **_scaling(Workload("4B", 32, 8, None, ("shared",), warm_up=True), turns=4, reply=8),
    },
}
