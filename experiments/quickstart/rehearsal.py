"""The replies of a rehearsal's models."""

from contextlib import ExitStack

import esopt
from experiments.command import Arguments
from experiments.fair_evaluation.rehearsal import first_right_replies
from experiments.quickstart.protocol import FIRST_SEED


def stage(given: Arguments, stack: ExitStack) -> list[str]:
    seeds = given.numbers("seeds") or sorted({FIRST_SEED[table] for table in given.among("tables", FIRST_SEED)})
    return [reply for seed in seeds for reply in first_right_replies(esopt.configure(f"seed={seed}"))]
