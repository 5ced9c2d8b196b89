"""A typical episode of each task. Sudoku's is measured. The papers give no counts, so we assume the others."""

from typing import Any, NamedTuple

import esopt


class Typical(NamedTuple):
    """In tokens, but for the turns."""

    turns: int | None  # None: the task's horizon
    opening: int  # that all episodes share
    observation: int
    reply: int
    history: bool = False  # earlier turns stay in the prompt
    step_seconds: float = 0.0  # of the environment


TYPICAL = {  # by the name of the task, or of its class
    "sudoku": Typical(None, 136, 544, 8),
    "clues": Typical(None, 90, 25, 4, history=True),
    "MixedHorizons": Typical(None, 90, 25, 4, history=True),
    "Math": Typical(5, 150, 150, 700, history=True, step_seconds=0.3),
    "DocVQA": Typical(8, 200, 400, 100, history=True, step_seconds=1),
    "WebArena": Typical(10, 1200, 3500, 80, step_seconds=5),
    "Countdown": Typical(1, 60, 80, 300),
    "EasyCountdown": Typical(1, 2, 10, 7),
    "Conciseness": Typical(1, 20, 20, 30),
    "ALFWorld": Typical(30, 100, 200, 60, history=True),
    "Mind2Web": Typical(7, 200, 3000, 200),
    "Heuristics": Typical(1, 300, 400, 350),
}


def typical_of(config: Any) -> Typical:
    typical = TYPICAL[getattr(config.task, "env", config.task.name).rpartition(":")[2]]
    horizons = getattr(config.task, "args", {}).get("horizons", [])
    return typical._replace(turns=typical.turns or max(horizons, default=0) or config.task.horizon)


def work_of(config: Any, typical: Typical) -> esopt.Work:
    turns, opening, observation, reply, history, _ = typical
    assert turns
    turn, kept_turns = observation + reply, turns if history else 1
    context, most = opening + turn * (kept_turns + 1) / 2, config.sampling.max_tokens
    return esopt.Work(
        turns=turns,
        reply=reply,
        prefill=observation,
        shared=opening,
        kept=context - opening - turn,
        context=context,
        longest=config.sampling.max_context or opening + kept_turns * (observation + most),
        slowest=turns * min(3 * reply, most) if reply > 8 else turns * reply,
        distinct=opening + turns * (turn + reply) if history else turns * context,  # replies count again as branches
    )
