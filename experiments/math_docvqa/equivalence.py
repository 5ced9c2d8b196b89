"""A program that says whether two LaTeX answers are equal, by math-verify: a line of JSON in, a digit out.

sympy can compute for ever, in C code that no Python handler interrupts. So this is a process of its own, and the
system ends it when a comparison has had its time. That is processor time, so a busy machine gives the same grades.
"""

import json
import resource
import signal
import sys
from dataclasses import replace
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

SECONDS, MEMORY = 3.0, 2 * 2**30
# Its own list of units holds single letters, with which 2m equals 2.
LATEX = LatexExtractionConfig(normalization_config=replace(LatexExtractionConfig().normalization_config, units=False))


def equal(answer: str, gold: str) -> bool:
    # In a box, the whole text is one expression. Undelimited, 2\sqrt{3} would be read as 2.
    ours, theirs = (
        parse(rf"$\boxed{{{text}}}$", [LATEX], "no_fallback", "first_match", parsing_timeout=None)
        for text in (answer, gold)
    )
    if not (ours and theirs and verify(theirs, ours, timeout_seconds=None)):
        return False
    # math-verify compares to a fixed number of decimal places, by which all tiny values are equal.
    found, wanted = _numbers(ours[0]), _numbers(theirs[0])
    return len(found) != len(wanted) or all(any(_close(a, b) for b in wanted) for a in found)


def _numbers(value: Any) -> list[Any]:
    if isinstance(value, sympy.Eq):
        return _numbers(value.rhs) if value.lhs.is_Symbol or value.lhs.is_number else []
    if isinstance(value, sympy.MatrixBase | sympy.Tuple | sympy.Set):
        parts = value.flat() if isinstance(value, sympy.MatrixBase) else value.args
        return [number for part in parts for number in _numbers(part)]
    return [value] if isinstance(value, sympy.Expr) and value.doit().is_number else []


def _close(a: Any, b: Any) -> bool:
    """A decimal may be rounded to six digits, unless it stands for a whole number. Exact values must agree."""
    rounded = (a.has(sympy.Float) or b.has(sympy.Float)) and not (a.is_Integer or b.is_Integer)
    tolerance = 5e-6 if rounded else 1e-14 if a.has(sympy.Float) or b.has(sympy.Float) else 1e-40
    a, b = (value.doit().evalf(60) for value in (a, b))
    if a == b or not (a.is_finite and b.is_finite):
        return a == b
    return bool(abs(a - b) <= tolerance * abs(b))


def main() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    equal(r"\frac{1}{2}", "0.5")  # builds the parser, which is not the first answer's time
    print("ready", flush=True)
    for line in sys.stdin:  # ends with the parent
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            verdict = equal(*json.loads(line))
        except Exception:  # sympy raises errors of every kind on nonsense, which is a wrong answer
            verdict = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(int(verdict), flush=True)


if __name__ == "__main__":
    main()
