"""python -m experiments.heuristics.timings [out=FILE]: how long scoring takes, beside the authors' evaluators."""

import time
from statistics import median

from esopt import read_rows, write_rows
from experiments.command import ROOT, Arguments, run
from experiments.heuristics.problem import load_problem
from experiments.heuristics.scoring import Scorer
from experiments.results import provenance

REFERENCE = ROOT / "results/paper/heuristics_evaluators.csv"
REPEATS = 15
HEURISTICS = {
    "nearest": "unvisited_nodes[np.argmin(distance_matrix[current_node, unvisited_nodes])]",
    "lowest_id": "unvisited_nodes.min()",
    "value_per_weight": "np.argmax(np.where(weights <= remaining_capacity, values / weights, -np.inf))",
    "highest_value": "np.argmax(np.where(weights <= remaining_capacity, values, -np.inf))",
    "constant": "0.0",
    "sum": "sum(el)",
    "inverse_distance": "1 / distance_matrix",
    "item_size": "np.tile(demand / demand.max(), (len(demand), 1))",
    "ones": "np.ones((len(demand), len(demand)))",
}


def program(signature: str, heuristic: str) -> str:
    return f"import numpy as np\n\ndef {signature}:\n    return {HEURISTICS[heuristic]}\n"


def main() -> None:
    out, rows = Arguments(out=str(ROOT / "results/heuristics/evaluators.csv")).path("out"), []
    for theirs in read_rows(REFERENCE):
        problem, seconds = load_problem(theirs["problem"]), []
        with Scorer(problem) as scorer:
            for _ in range(1 + REPEATS):  # the first warms the sandbox and the solver
                start = time.perf_counter()
                cost, error = scorer.score(program(problem.SIGNATURE, theirs["heuristic"]))
                seconds.append(time.perf_counter() - start)
                if error:
                    raise SystemExit(f"{theirs['heuristic']} is invalid: {error}")
        row = {"problem": problem.name, "heuristic": theirs["heuristic"], "cost": cost}
        timed = {"seconds": round(median(seconds[1:]), 4), "slowest_seconds": round(max(seconds[1:]), 4)}
        reference = {f"reference_{key}": theirs[key] for key in ("cost", "seconds", "source")}
        print(*row.values(), f"{timed['seconds']} s, against {theirs['seconds']} s", flush=True)
        rows.append(row | timed | {"repeats": REPEATS} | provenance("cpu") | reference)
    write_rows(out, rows)


if __name__ == "__main__":
    run(main)
