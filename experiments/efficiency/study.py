"""Memory and seconds of one generation on a real model and task, as one thing at a time varies."""

import shlex
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import esopt
from esopt import EsoptError
from experiments.command import Arguments
from experiments.results import provenance

METHODS = ("inference", "es", "grpo", "ppo")


@dataclass(frozen=True)
class Study:
    """The first of each list holds while another list varies. `rows` varies for ES alone, at the largest population."""

    models: tuple[str, ...] = (esopt.ModelConfig().name,)
    horizons: tuple[int | None, ...] = (None,)  # None: the task's own
    populations: tuple[int, ...] = (8,)
    rows: tuple[int, ...] = ()


OURS = Study(
    tuple(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")),
    horizons=(2, 6, 16),
    populations=(4, 12, 32),
    rows=(1, 4, 16, 64),
)


class Point(NamedTuple):
    method: str
    model: str
    horizon: int | None
    population: int  # for GRPO and PPO, the episodes on each problem
    rows: int | None = None


def cells_of(study: Study, methods: tuple[str, ...]) -> dict[Point, list[str]]:
    """Each with the axes on which it lies."""
    axes = {"horizon": study.horizons, "population": study.populations, "model": study.models}
    cells: dict[Point, list[str]] = {}
    for axis, values in axes.items():
        for value, method in ((value, method) for value in values for method in methods):
            base: Any = Point(method, study.models[0], study.horizons[0], study.populations[0])
            cells.setdefault(base._replace(**{axis: value}), []).append(axis)
    largest = Point("es", study.models[0], study.horizons[0], study.populations[-1])
    return cells | {largest._replace(rows=rows): ["rows"] for rows in study.rows}


def fill_study(given: Arguments, is_users: bool) -> None:
    study = Study() if is_users else OURS
    lists = {key: given.numbers(key, low) for key, low in (("horizons", 1), ("populations", 2), ("rows", 1))}
    chosen: dict[str, Any] = lists | {"models": given.listed("model")}
    study = replace(study, **{key: values for key, values in chosen.items() if values})
    try:
        words = [f"task={given['task']}"] * bool(given["task"]) + shlex.split(given["settings"])
    except ValueError as error:
        raise EsoptError(f"settings must be keys of `esopt train`, with spaces between them: {error}.") from error
    cells = cells_of(study, given.among("methods", METHODS) or METHODS)
    configs = {cell: _configure(cell, words) for cell in cells}  # any mistake shows before anything is timed
    plans = {cell: esopt.plan(config) for cell, config in configs.items()}
    path, table, failures = given.path("out") / "study.csv", [], 0
    for cell, config in configs.items():
        plan = plans[cell]
        costs = plan.costs[-1]
        row: dict[str, Any] = cell._asdict() | {
            "task": config.task.name,
            "problems": config.schedule.batch,
            "status": "does not fit",
        }
        row |= {
            "weight_bytes": round(costs.weights),
            "optimizer_bytes": round(costs.optimizer) * (cell.method != "inference"),
        }
        row |= {"planned_bytes": round(plan.memory[-1]), "planned_seconds": round(costs.seconds, 2)}
        try:
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # so that no cell's memory counts in the next
                row |= {} if plan.obstacle else pool.submit(measure, cell.method, config).result()
        except (EsoptError, BrokenProcessPool) as error:
            failures, row["status"] = failures + 1, "failed"
            print(error)
        measured = (
            f"{row['seconds']:.1f} s, {row['peak_memory_bytes'] / 1e9:.2f} GB" if "seconds" in row else row["status"]
        )
        print(
            f"{', '.join(f'{key}={value}' for key, value in cell._asdict().items() if value)}: {measured}", flush=True
        )
        table += [{"axis": axis} | row | provenance(plan.machine.device) for axis in cells[cell]]
        path.parent.mkdir(parents=True, exist_ok=True)
        esopt.write_rows(path, table)
    print(f"For the figures: python -m analysis {shlex.quote(str(path.parent))}")
    if failures:
        raise EsoptError(f"{failures} of {len(cells)} cells failed.")


def _configure(cell: Point, words: list[str]) -> Any:
    """Every method plays the same number of episodes."""
    words = [*words, f"model.name={cell.model}", "eval.episodes=1", "eval.every=0"]
    words += [f"task.horizon={cell.horizon}"] if cell.horizon else []
    words += [f"batch.rows={cell.rows}"] if cell.rows else []
    is_es = cell.method in ("inference", "es")
    config: Any = esopt.configure(
        *(word for word in words if esopt.is_read_by("es", word)), f"es.population={cell.population}"
    )
    if not is_es:
        sizes = [f"rl.group={cell.population}", f"rl.batch={config.es.batch}", "rl.keep=last"]
        own = [word for word in words if esopt.is_read_by(cell.method, word)]
        config = esopt.configure(*own, f"method={cell.method}", *sizes)
    return config


def measure(method: str, config: Any) -> dict[str, Any]:
    """The last generation of the real training loop. A GPU has one before it, for compiling."""
    from experiments.efficiency import contenders

    engine = esopt.load_engine(config)
    train: Any = esopt.train
    model = engine.model
    if model is None:
        raise EsoptError("The study measures one process, with engine=transformers and workers=1.")
    if method == "inference":
        engine = contenders.make(method, model, engine.chat.tokenizer, config.batch)
    elif method != "es":
        from experiments.efficiency.unsaved import TRAINERS  # TRL must not count in the others' memory

        train = TRAINERS[method].train
    config.schedule.generations = 1 + (model.device.type == "cuda")
    with tempfile.TemporaryDirectory() as folder:
        train(replace(config, run_dir=f"{folder}/run"), None, engine, None)
        last = esopt.read_rows(Path(folder, "run/train.csv"))[-1]
    counts = {key: int(last[key]) for key in ("episodes", "turns", "flops", "peak_memory_bytes")}
    dtype = str(model.dtype).removeprefix("torch.")
    return {"status": "measured", "dtype": dtype, "seconds": float(last["seconds"]), **counts, "seed": config.seed}
