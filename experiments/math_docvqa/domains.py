"""What Trace2Skill is told about each task."""

from dataclasses import replace
from functools import partial

import esopt
from experiments.math_docvqa.react import OBSERVATION
from experiments.math_docvqa.tasks import AgentTask, DocVQA
from experiments.skills import Domain, Trace

MATH = Domain(
    "solve mathematical problems with a bash tool",
    "# Solving problems\n\n## Rules\n- Compute with the tool.\n- Check the result.\n- Keep to the answer's format.",
    successes=False,
)
DOCVQA = Domain(
    "answer questions about scanned pages, which it reads by running OCR with a bash tool",
    "# Reading pages\n\n## Rules\n- Read the page first.\n- Go by its labels and layout.\n- Answer briefly.",
)


def domain_of(task: esopt.Task) -> Domain:
    assert isinstance(task, AgentTask)
    return replace(DOCVQA if isinstance(task, DocVQA) else MATH, notes=partial(_notes, task))


def _notes(task: AgentTask, trace: Trace) -> dict[str, str]:
    golds = task.question(esopt.Problem("train", trace.problem)).golds
    prediction = task.prediction(trace.turns[-1][1])
    notes = {"Correct answer": " or ".join(golds), "Agent's answer": prediction or "none"}
    if not trace.succeeded:
        ran = any(isinstance(seen, str) and seen.startswith(OBSERVATION) for seen, _ in trace.turns)
        notes["Failure"] = "no command was run" if not ran else "wrong answer" if prediction else "no final answer"
    return notes
