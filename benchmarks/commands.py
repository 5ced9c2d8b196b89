"""python -m benchmarks.commands [cases=a,b] [out=DIR]: each command as a user gives it, on a small and a large input.

The model is tiny, so the seconds are what esopt itself costs: starting, reading, scheduling and writing.
"""

import json
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from esopt.io import write_rows
from esopt.tasks.sudoku_puzzles import draw
from experiments.command import ROOT, Arguments, run
from experiments.efficiency import models
from experiments.results import provenance, replace_rows

BRIEF = "es.population=2 es.batch=1 es.generations=2 eval.episodes=2 eval.every=0 sampling.max_tokens=2"
TRAIN = f"-m esopt train model.name={{model}} model.device=cpu run_dir={{run}} {BRIEF}"
PROMPTS = f"{TRAIN} task=prompts task.reward={{reward}}:length task.train={{data}} task.eval={{data}}"
PYTHON = "import esopt, sys; esopt.train(esopt.configure(*sys.argv[1:]))"
REWARD = "def length(reply, row):\n    return len(reply)\n"
# What is run, with {size} for the size, and the sizes. A case that names {history} needs `generations` before it.
CASES: dict[str, tuple[str, tuple[int, ...]]] = {
    "help": ("-m esopt --help", (1,)),
    "mistake": ("-m esopt train preset=sudoku_h15 es.sigmma=1", (1,)),
    "experiment_help": ("-m experiments.sudoku --help", (1,)),
    "experiment_mistake": ("-m experiments.sudoku scale=big", (1,)),
    "imports": ("-c 'from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5ForCausalLM'", (1,)),
    "generations": (f"{TRAIN} task.horizon=1 es.generations={{size}} run_dir={{history}}", (2, 1000)),
    "finished_run": ("-m esopt train run_dir={history}", (2, 1000)),
    "eval_history": ("-m esopt eval run_dir={history}", (2, 1000)),
    "export_history": ("-m esopt export run_dir={history} out={run}", (2, 1000)),
    "analysis_history": ("-m analysis {history}", (2, 1000)),
    "python_population": (f"-c '{PYTHON}' {TRAIN.removeprefix('-m esopt train')} es.population={{size}}", (2, 512)),
    "horizon": (f"{TRAIN} task.horizon={{size}}", (2, 200)),
    "eval_episodes": ("-m esopt eval model.name={model} sampling.max_tokens=2 eval.episodes={size}", (2, 2000)),
    "prompts_csv": (PROMPTS.replace("{data}", "{data}.csv"), (10, 500_000)),
    "prompts_jsonl": (PROMPTS.replace("{data}", "{data}.jsonl"), (10, 500_000)),
    "puzzles_drawn": (f"{TRAIN} task=sudoku task.horizon=1 task.puzzles={{size}}", (10, 20_000)),
    "puzzles_csv": (f"{TRAIN} task=sudoku task.horizon=1 task.train={{data}}-puzzles.csv", (10, 100_000)),
    "sweep": (f"{TRAIN} -m seed=range({{size}})", (1, 4)),
    "analysis": ("-m analysis results={results}", (1,)),
}


def prepare(template: str, size: int, folder: Path) -> list[str]:
    """The command, once the files that it reads are there."""
    paths = {name: folder / f"{name}-{size}" for name in ("run", "history", "data", "results")}
    paths |= {"model": folder / "model", "reward": folder / "reward.py"}
    paths["reward"].write_text(REWARD)
    data, generator = paths["data"], random.Random(0)
    shutil.rmtree(paths["run"], ignore_errors=True)
    if "{data}." in template:
        rows = [
            {"prompt": f"Question {n}: " + "what is the sum of the two roots? " * 6, "answer": n} for n in range(size)
        ]
        write_rows(data.with_suffix(".csv"), rows)
        data.with_suffix(".jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    if "{data}-puzzles" in template:
        boards = (draw(generator, 9, 1)[0] for _ in range(size))
        write_rows(Path(f"{data}-puzzles.csv"), [{"puzzle": "".join(str(d) for r in b for d in r)} for b in boards])
    if "{results}" in template:
        shutil.copytree(ROOT / "results", paths["results"])
    return [sys.executable, *(word.format(size=size, **paths) for word in shlex.split(template))]


def main() -> None:
    given = Arguments(cases="", out=str(ROOT / "results/efficiency"))
    cases, origin = given.among("cases", CASES) or CASES, provenance("cpu")
    with tempfile.TemporaryDirectory() as folder:
        for part in models.load("tiny", "cpu", fixed_lengths=True):
            part.save_pretrained(Path(folder, "model"))
        for case in cases:
            template, sizes = CASES[case]
            for size in sizes:
                command, start = prepare(template, size, Path(folder)), time.perf_counter()
                done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
                seconds = round(time.perf_counter() - start, 2)
                if done.returncode != ("mistake" in case):
                    raise SystemExit(f"{shlex.join(command)} ended with status {done.returncode}:\n{done.stderr}")
                print(f"{case}, {size:,}: {seconds} s", flush=True)
                labels = {"case": case, "size": size}
                replace_rows(given.path("out") / "commands.csv", labels, [labels | {"seconds": seconds} | origin])


if __name__ == "__main__":
    run(main)
