"""What each of EoH's five operators asks of the model, and how a reply is read."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

from experiments.heuristics.journal import Candidate
from experiments.heuristics.problem import Problem

# How many parents each is shown, and its request.
OPERATORS = {
    "i1": (0, "Design a new heuristic."),
    "e1": (2, "Design a heuristic that works in a wholly different way from these."),
    "e2": (2, "Find the idea that these share, then design a different heuristic that builds on it."),
    "m1": (1, "Design a modified version of this heuristic."),
    "m2": (1, "Find the main parameters of this heuristic, and design a version with other values for them."),
}
FENCED = re.compile(r"```[^\n`]*\n(.*?)(?:```|\Z)", re.DOTALL)  # a reply that was cut off leaves its block open
UNFENCED = re.compile(r"^((?:import \w|from [\w.]+ import |def \w).*?)(?:```|\Z)", re.DOTALL | re.MULTILINE)
FUNCTION = re.compile(r"\bdef \w")


def prompt(problem: Problem, operator: str, parents: Sequence[Candidate], prefix: str) -> list[dict[str, Any]]:
    """Parents are shown without their costs. The reply goes on from `prefix`."""
    shown = [f"Heuristic {i}: {parent.idea}\n```python\n{parent.code}\n```" for i, parent in enumerate(parents, 1)]
    function = f"the Python function `{problem.SIGNATURE}` with its imports"
    form = "Give the code." if prefix else f"Give its idea in one sentence inside braces, then {function}, and no more."
    request = "\n\n".join([problem.DESCRIPTION, *shown, f"{OPERATORS[operator][1]} {form}"])
    begun = [{"role": "assistant", "content": prefix, "prefix": True}] if prefix else []
    return [{"role": "user", "content": request}, *begun]


def parse(reply: str) -> tuple[str, str]:
    """The idea and the code. The code is empty if the reply has none."""
    block = next((found for found in FENCED.finditer(reply) if FUNCTION.search(found[1])), UNFENCED.search(reply))
    if block is None:
        return "", ""
    before, after = reply[: block.start()], reply[block.end() :]
    braced = re.search(r"\{([^{}]+)\}", before + after)
    return " ".join((braced[1] if braced else before).split()), textwrap.dedent(block[1]).strip()
