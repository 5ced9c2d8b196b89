"""The replies of a rehearsal's models. They differ in length and in form, so both tasks' rewards vary."""

from contextlib import ExitStack

from experiments.command import Arguments


def stage(given: Arguments, stack: ExitStack) -> list[str]:
    return [" It is 8.", " So.</think>\n<answer>1 + 2</answer>", " So it is.</think> No."]
