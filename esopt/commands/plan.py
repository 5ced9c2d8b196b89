"""`esopt plan`: what a run will take, from the model's config and tokenizer alone."""

import copy
import math
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from esopt.config import Config, EvalConfig, validate
from esopt.engines.checkpoint import Checkpoint
from esopt.engines.transformers.engine import MEMBERS_PER_BATCH
from esopt.errors import EsoptError
from esopt.io import read_rows
from esopt.planning.costs import Costs, costs_of
from esopt.planning.engine import playing_costs
from esopt.planning.fit import context_of_model, remedies, sizes_of, why_too_large
from esopt.planning.machine import Machine
from esopt.planning.work import Work, sample_work
from esopt.tasks import Task, make_task
from esopt.training.methods import train

SHORT_REPLY = 8
SLICE_EPISODES = 64
TIME_MARGIN, MEASURED_MARGIN = 1.5, 1.25  # the factors by which an estimate may be off


@dataclass(frozen=True)
class RunPlan:
    """Each pair is for the shortest replies and for the longest."""

    title: str
    machine: Machine
    costs: tuple[Costs, Costs]
    run_seconds: tuple[float, float]
    model_bytes: int
    fewest_gpus: int | None  # None: no number is enough
    obstacle: str | None  # why it does not fit
    basis: str
    margin: float

    @property
    def memory(self) -> tuple[float, float]:
        low, high = (costs.weights + costs.optimizer + costs.rest for costs in self.costs)
        return low, high

    def __str__(self) -> str:
        (low, high), on_gpu = self.costs, self.machine.device == "cuda"
        parts = (
            f"{_gb(high.weights)} of weights, {_gb(high.optimizer)} of training state, {_gb(low.rest, high.rest)} else"
        )
        disk = high.disk + high.passing_disk
        lines = {
            "GPU memory" if on_gpu else "memory": f"{_gb(*self.memory)}: {parts}",
            "host memory": _gb(high.host) if on_gpu else "",
            "disk": f"{_gb(disk)} for the run, and about {_gb(self.model_bytes)} for the model",
            "fewest GPUs": f"{self.fewest_gpus or 'no number is enough'}" if on_gpu else "",
            "a generation": self._duration(low.seconds, high.seconds),
            "the run": self._duration(*self.run_seconds),
        }
        table = [f"  {name:13} {text}" for name, text in lines.items() if text]
        return "\n".join([f"Estimates for {self.title}:", *table, self.obstacle or "It fits.", self.basis])

    def _duration(self, *seconds: float) -> str:
        low, high = min(seconds) / self.margin, max(seconds) * self.margin
        unit, size = ("hours", 3600) if high > 10_800 else ("minutes", 60) if high > 180 else ("seconds", 1)
        return f"{_number(low / size)} to {_number(high / size)} {unit}"


def plan(
    config: Config,
    gpu_gb: float | None = None,
    gpus: int | None = None,
    reply_tokens: int | None = None,
    measure: bool = False,
    task: Task | None = None,
) -> RunPlan:
    """For cards of `gpu_gb` gigabytes, or else for this machine. `gpus` counts the processes of a gradient method."""
    validate(config)
    for key, value in {"gpu_gb": gpu_gb, "gpus": gpus, "reply_tokens": reply_tokens}.items():
        if value is not None and not (type(value) in (int, float if key == "gpu_gb" else int) and 0 < value < math.inf):
            raise EsoptError(f"{key} must be a {'number' if key == 'gpu_gb' else 'whole number'} above 0, not {value}.")
    if not isinstance(measure, bool) or (measure and gpu_gb):
        raise EsoptError("measure must be true or false. It times this machine, so it does not go with gpu_gb.")
    dtype = "bfloat16" if gpu_gb and config.model.dtype == "auto" else config.model.dtype
    model = replace(config.model, dtype=dtype, device="cpu") if gpu_gb else config.model
    checkpoint, task = Checkpoint(model, with_weights=False), task or make_task(config.task)
    limit = min(filter(None, (gpu_gb, config.batch.memory_gb)), default=None)
    sizes, context = sizes_of(checkpoint), context_of_model(checkpoint)
    machine = Machine.of("cuda" if gpu_gb else checkpoint.device.type, limit, gpus)

    def works_for(*replies: int) -> list[Work]:
        with task.environments() as environments:
            return [sample_work(config, task, environments, checkpoint.chat, context, reply) for reply in replies]

    most = config.sampling.max_tokens
    works = works_for(*dict.fromkeys([reply_tokens or min(SHORT_REPLY, most), reply_tokens or most]))
    found = remedies(config, checkpoint, works[-1], machine)
    obstacle = why_too_large(costs_of(config, sizes, works[-1], machine), machine, found)
    speed, timed = 1.0, "an H100" if machine.device == "cuda" else "this CPU"
    if measure := measure and not obstacle:
        part, row = _measure_slice(config, task)
        [work] = works_for(round(row["generated_tokens"] / row["turns"]))
        works = [work.lasting(row["turns"] / row["episodes"])]
        speed, timed = row["seconds"] / costs_of(part, sizes, works[0], machine).seconds, "this machine, as measured"
    costs = [costs_of(config, sizes, work, machine) for work in works]
    costs = [replace(own, seconds=own.seconds * speed) for own in costs]

    generations, every = config.schedule.generations, config.eval.every
    evaluations = 1 + (math.ceil(generations / every) if every else 1)
    held_out = len(task.held_out_problems(config.eval.split, config.eval.episodes)) / config.workers
    run_seconds = [
        generations * own.seconds
        + evaluations * speed * playing_costs(sizes, work, machine, config.batch, 1, held_out, own.weights).seconds
        for own, work in zip(costs, works, strict=True)
    ]
    lengths = " to ".join(dict.fromkeys(f"{work.reply:,.0f}" for work in works))
    basis = f"Times are for {timed}, with {works[-1].turns:.3g} turns an episode and replies of {lengths} tokens."
    if not measure:
        basis += " They leave out the environment's own time, and the turns are those that made-up replies led to."
    where = f"{machine.memory / 1e9:.0f} GB {'GPUs' if machine.device == 'cuda' else 'of CPU memory'}"
    return RunPlan(
        f"method={config.method} on {config.model.name} in {checkpoint.dtype_name}, with {where}",
        machine,
        (costs[0], costs[-1]),
        (run_seconds[0], run_seconds[-1]),
        sizes.parameters * 2,
        found[0].gpus if found else None,
        obstacle,
        basis,
        MEASURED_MARGIN if measure else TIME_MARGIN,
    )


def _measure_slice(config: Config, task: Task) -> tuple[Config, dict[str, float]]:
    """Trains on a part of a generation twice, the first time to warm up. Returns those settings, and the second row."""
    part = copy.deepcopy(config)
    # A batch costs more with more members in it, so the slice has all that share one, and fewer problems.
    part.es.population = min(part.es.population, 2 if part.es.noise == "independent" else MEMBERS_PER_BATCH)
    members = getattr(part.schedule, "group", part.es.population)
    part.schedule.generations, part.schedule.batch = 2, min(part.schedule.batch, math.ceil(SLICE_EPISODES / members))
    part.eval, part.hook = EvalConfig(episodes=1, every=0, split=config.eval.split), None
    part.log.report_to = "none"
    with TemporaryDirectory(dir=".", prefix=".plan-") as folder:  # on the disk that the run would use
        train(replace(part, run_dir=f"{folder}/run"), task=task)
        row = read_rows(Path(folder, "run/train.csv"))[-1]
    if not int(row["turns"]):
        raise EsoptError("No episode could begin, so there is nothing to measure.")
    return part, {key: float(row[key]) for key in ("seconds", "episodes", "turns", "generated_tokens")}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 10 else f"{value:.2g}"


def _gb(*sizes: float) -> str:
    return " to ".join(dict.fromkeys(f"{size / 1e9:,.1f}" for size in sorted(sizes))) + " GB"
