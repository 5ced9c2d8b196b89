"""What each of EoH's five operators asks of the model, and how a reply is read."""

import ast
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from esopt import final_answer
from experiments.heuristics.journal import Candidate
from experiments.heuristics.problem import DesignProblem

# How many parents each is shown, and its request.
OPERATORS = {
    "i1": (0, "Design a new heuristic."),
    "e1": (2, "Design a heuristic that works in a wholly different way from these."),
    "e2": (2, "Find the idea that these share, then design a different heuristic that builds on it."),
    "m1": (1, "Design a modified version of this heuristic."),
    "m2": (1, "Find the main parameters of this heuristic, and design a version with other values for them."),
}
# A fence in the middle of a line is part of a string. A reply that was cut off leaves its block open.
FENCED = re.compile(r"```[^\n`]*\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)
UNFENCED = re.compile(r"^((?:import \w|from [\w.]+ import |def \w).*?)(?:```|\Z)", re.DOTALL | re.MULTILINE)
FUNCTION = re.compile(r"\bdef (\w+)")


def prompt(problem: DesignProblem, operator: str, parents: Sequence[Candidate], prefix: str) -> list[dict[str, Any]]:
    """Parents are shown without their costs. The reply goes on from `prefix`."""
    shown = [f"Heuristic {i}: {parent.idea}\n```python\n{parent.code}\n```" for i, parent in enumerate(parents, 1)]
    function = f"the Python function `{problem.SIGNATURE}` with its imports"
    form = "Give the code." if prefix else f"Give its idea in one sentence inside braces, then {function}, and no more."
    request = "\n\n".join([problem.DESCRIPTION, *shown, f"{OPERATORS[operator][1]} {form}"])
    begun = [{"role": "assistant", "content": prefix, "prefix": True}] if prefix else []
    return [{"role": "user", "content": request}, *begun]


def parse(reply: str, function: str = "") -> tuple[str, str]:
    """The idea and the code of the final answer. The code is empty if it has none.

    The program is the last block that defines `function`, or else any, with the imports and helpers of other blocks.
    """
    answer = final_answer(reply)
    blocks = list(FENCED.finditer(answer))
    if not any(FUNCTION.search(block[1]) for block in blocks):
        blocks = list(UNFENCED.finditer(answer))[-1:]
    if not blocks:
        return "", ""
    codes = [textwrap.dedent(block[1]).strip() for block in blocks]
    defined = [{re.sub(r"_v\d$", "", name) for name in FUNCTION.findall(code)} for code in codes]  # f_v2 serves as f
    last = max(range(len(codes)), key=lambda index: (function in defined[index], bool(defined[index]), index))
    own = defined[last] & {function} or defined[last]
    helpers = [code for code, names in zip(codes, defined, strict=True) if not names & own and _only_defines(code)]
    program = "\n\n".join([*(code for code in helpers if code != codes[last]), codes[last]])
    prose = blocks[0].re.sub("", answer)
    braced = re.search(r"\{([^{}]+)\}", prose)
    return " ".join((braced[1] if braced else answer[: blocks[0].start()]).split()), program


def _only_defines(code: str) -> bool:
    """Not an example of use, a shell command or a program's output."""
    try:
        statements = ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return bool(statements) and all(isinstance(s, ast.Import | ast.ImportFrom | ast.FunctionDef) for s in statements)
