"""The work of one cell: a search and what it leaves for a reader, then the scores of its best program."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path

import esopt
from esopt import write_rows, write_whole
from experiments.grid import Row, gpus
from experiments.heuristics.journal import Candidate, Journal, Offspring
from experiments.heuristics.problem import load_problem
from experiments.heuristics.scoring import Scorer
from experiments.heuristics.search import Search, survivors
from experiments.heuristics.settings import Settings
from experiments.training import on_every_gpu


def search(folder: Path, settings: Settings, fingerprint: str = "") -> list[Row]:
    """The problem's fingerprint is in the cell's name, so an edited problem starts a new search."""
    dtype = "bfloat16" if gpus() else "float32"  # a stored search must replay on any CPU
    config = on_every_gpu(esopt.Config(model=esopt.ModelConfig(settings.model, dtype=dtype)))
    with Scorer(load_problem(settings.problem), settings.seconds) as scorer, ExitStack() as stack:
        engine = esopt.load_engine(config)
        if config.workers > 1:
            stack.callback(engine.close)
        for batches in Search(settings, engine, scorer).run(folder):
            rows = report(folder, batches)
            print(time.strftime("%X"), rows[-1], flush=True)
    plot(folder, rows)
    return rows


def score_best(folder: Path, settings: Settings, searched: Path) -> list[Row]:
    """A row for each set. A program that fails on one has its reason there, and no cost."""
    candidates = _candidates(Journal(searched).batches())
    counts = {"candidates": len(candidates), "valid": sum(candidate.valid for candidate in candidates)}
    problem = load_problem(settings.problem)
    names = ("train", *problem.TESTS)
    if not (best := survivors(candidates, 1)):
        return [{"set": name, "cost": None, "error": "no program was valid"} | counts for name in names]
    with Scorer(problem, settings.seconds) as scorer:
        scores = {name: scorer.score(best[0].code, name) for name in names[1:]}
    return [
        {"set": name, "cost": None if error else cost, "error": as_text(error)} | counts
        for name, (cost, error) in ({"train": (best[0].cost, "")} | scores).items()
    ]


def report(folder: Path, batches: Sequence[Offspring]) -> list[Row]:
    """Write best.py, candidates.csv and progress.csv, and return the rows of the last."""
    progress: list[Row] = []
    listed: list[Row] = []
    best: list[Candidate] = []
    for batch in batches:
        step = {"generation": batch.generation, "operator": batch.operator, "sigma": batch.sigma}
        for c, reward in zip_longest(batch.candidates, batch.rewards or ()):
            texts = {name: as_text(getattr(c, name)) for name in ("error", "idea", "code")}
            outcome = {"parents": " ".join(map(str, c.parents)), "cost": c.cost if c.valid else None, "reward": reward}
            listed.append({"number": c.number} | step | outcome | texts)
        best = survivors([*best, *batch.candidates], 1)
        progress.append(
            step
            | {
                "updated": len(set(batch.rewards or ())) > 1,
                "candidates": len(batch.candidates),
                "valid": sum(c.valid for c in batch.candidates),
                "spent": len(listed),
                "best_cost": best[0].cost if best else None,
                "generated_tokens": sum(c.tokens for c in batch.candidates),
                "generating_seconds": round(batch.generating_seconds, 2),
                "scoring_seconds": round(batch.scoring_seconds, 2),
            }
        )
    write_rows(folder / "candidates.csv", listed)
    write_rows(folder / "progress.csv", progress)
    if best:
        write_whole(folder / "best.py", readable(best[0]))
    return progress


def readable(best: Candidate) -> str:
    """The idea is on the third line, where Python no longer looks for an encoding, and has no control characters."""
    idea = "".join(filter(str.isprintable, best.idea))
    return (
        f"# Candidate {best.number}, with a cost of {best.cost} on the training set.\n"
        "# A model wrote it: read it before you run it outside the sandbox.\n"
        + (f"# {idea}\n" if idea else "")
        + f"{best.code}\n"
    )


def plot(folder: Path, progress: Sequence[Row]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Candidates", ylabel="Best cost so far, on the training set")
    axes.plot([row["spent"] for row in progress], [row["best_cost"] for row in progress], ".-", drawstyle="steps-post")
    axes.set_xlim(0, progress[-1]["spent"] + 1)
    figure.savefig(folder / "best_so_far.png", dpi=130)


def as_text(text: str) -> str:
    """For a CSV: a bare carriage return would end its row, and a spreadsheet would run what looks like a formula."""
    text = "\n".join(text.splitlines())
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _candidates(batches: Sequence[Offspring]) -> list[Candidate]:
    return [candidate for batch in batches for candidate in batch.candidates]
