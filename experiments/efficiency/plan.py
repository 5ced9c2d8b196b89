"""What the timings at the paper's scale will take, by the arithmetic of `esopt plan`."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import esopt
from experiments.efficiency import models
from experiments.efficiency.cells import configure
from experiments.efficiency.protocol import Workload
from experiments.efficiency.scripts import ScriptedTask
from experiments.planning.episodes import Typical, work_of
from experiments.planning.plan import H100_GB, sizes_in_bfloat16

# The published procedure against ours with independent noise, as measured on Sudoku: 492 s and 179 s.
REFERENCE_SLOWDOWN = 2.75


def describe(cells: Sequence[tuple[Workload, str]]) -> str:
    every = [costs_of(*cell) for cell in cells]
    lines = {
        "in all": f"{len(cells)} cells, {sum(costs.seconds for costs in every) / 3600:.1f} hours",
        "downloads": "none, since the weights are random",
        "disk": "next to none, since no weights are saved",
        "host memory": f"{max(costs.host for costs in every) / 1e9:,.0f} GB",
        "fewest GPUs": f"1, with {max(costs.least_bytes for costs in every) / 1e9:.0f} GB. It uses no more than one.",
    }
    return "\n".join(["Estimates for one H100:", *(f"  {name:20} {text}" for name, text in lines.items())])


def costs_of(workload: Workload, contender: str) -> esopt.Costs:
    assert workload.script
    task = ScriptedTask([workload.script], workload.problems)
    config = configure(workload, "independent" if contender == "reference" else contender, task)
    config.es.population = workload.timed_members.get(contender, workload.members)
    turns = list(workload.script(0))
    prompt = fmean(len(messages[-1]["content"].split()) for messages, _ in turns)  # a word is about a token
    typical = Typical(len(turns), 0, round(prompt), round(fmean(reply for _, reply in turns)), len(turns[-1][0]) > 1)
    sizes, machine = sizes_in_bfloat16(models.shape(workload.model)), esopt.Machine.of("cuda", H100_GB, 1)
    costs = esopt.costs_of(config, sizes, work_of(config, typical), machine)
    return replace(costs, seconds=costs.seconds * (REFERENCE_SLOWDOWN if contender == "reference" else 1))
