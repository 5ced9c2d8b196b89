"""Tables and figures of measured time and memory."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from analysis.data import NOT_RUN, column, published, read, single, where
from analysis.report import Table, panels, with_legend

NAMES = {
    "inference": "Inference",
    "shared": "ES, shared noise",
    "low_rank": "ES, rank-1 noise",
    "independent": "ES, independent noise",
    "plain": "ES, shared noise, no kernels",
    "reference": "ES, the published procedure",
    "grpo": "GRPO",
    "ppo": "PPO",
}
IN_THE_PAPER = {"inference": "base", "independent": "esopt", "grpo": "grpo_a", "ppo": "ppo"}
DEPTHS, FULL_DEPTH = (4, 8), 32
PAPER_GPUS, PAPER_GENERATIONS = 4, 100


def load(results: Path, scale: str) -> pd.DataFrame:
    return where(read(results / "efficiency" / f"{scale}.csv"), status="measured")


def _origin(cells: pd.DataFrame) -> str:
    names = [", ".join(dict.fromkeys(column(cells, key))) for key in ("model", "dtype", "hardware")]
    return "{} in {} on {}, each cell timed once.".format(*names)


def memory(cells: pd.DataFrame) -> Table | None:
    if (cells := where(cells, workload="memory")).empty:
        return None
    rows = [
        {
            "Method": NAMES[cell["contender"]],
            "Weights, GB": single([cell["weight_bytes"]], 1e9),
            "Measured peak, GB": single([cell["peak_memory_bytes"]], 1e9),
            "Seconds": single([cell["seconds"]], digits=1),
        }
        for cell in cells.to_dict("records")
    ]
    return Table(f"One generation on the same episodes. {_origin(cells)} Not comparable with the paper.", rows)


def at_full_depth(cells: pd.DataFrame, contender: str, name: str, unit: float) -> str:
    """Measured if it fits, and otherwise extrapolated."""
    if measured := column(where(cells, workload="memory", contender=contender), name):
        return single(measured, unit)
    return f"{value / unit:.2f} (extrapolated)" if (value := extrapolated(cells, contender, name)) else NOT_RUN


def extrapolated(cells: pd.DataFrame, contender: str, name: str) -> float | None:
    """On the line through two reduced depths."""
    values = [v for d in DEPTHS for v in column(where(cells, workload=f"memory_{d}_layers", contender=contender), name)]
    return float(np.polyval(np.polyfit(DEPTHS, values, 1), FULL_DEPTH)) if len(values) == len(DEPTHS) else None


def memory_beside_the_paper(cells: pd.DataFrame) -> Table:
    theirs = where(published("sudoku"), model="Qwen3.5-4B", metric="gpu_memory_gb")
    rows = [
        {
            "Method": NAMES[contender],
            "Paper, GB": single(column(where(theirs, method=IN_THE_PAPER.get(contender)), "value"), missing="-"),
            "Weights, GB": at_full_depth(cells, contender, "weight_bytes", 1e9),
            "Measured peak, GB": at_full_depth(cells, contender, "peak_memory_bytes", 1e9),
            "Seconds": single(column(where(cells, workload="memory", contender=contender), "seconds")),
        }
        for contender in ("inference", "low_rank", "shared", "independent", "grpo", "ppo")
    ]
    caption = (
        "GPU memory at the shape of Qwen3.5-4B. The paper's 8.41 GB equals the weights alone. "
        f"Extrapolations are from {DEPTHS[0]} and {DEPTHS[1]} of the {FULL_DEPTH} layers."
    )
    return Table(caption, rows)


def speed(cells: pd.DataFrame) -> Table | None:
    rows = []
    for cell in cells.to_dict("records"):
        if reference := column(where(cells, workload=cell["workload"], contender="reference"), "seconds"):
            rows.append(
                {
                    "Workload": cell["workload"],
                    "Method": NAMES[cell["contender"]],
                    "Seconds": single([cell["seconds"]], digits=1),
                    "Speed-up": single(reference, cell["seconds"], 1),
                }
            )
    return Table(f"One generation. {_origin(where(cells, contender='reference'))}", rows) if rows else None


def headline(cells: pd.DataFrame) -> Figure | None:
    if (cells := where(cells, workload="sudoku")).empty:
        return None
    [hours] = column(where(published("sudoku"), metric="wall_clock_h", method="esopt", horizon=15), "value")
    seconds = {"As the paper reports it, on 4 GPUs": hours * 3600 * PAPER_GPUS / PAPER_GENERATIONS}
    shown = ("reference", "independent", "shared", "low_rank")
    seconds |= {NAMES[name]: value for name in shown for value in column(where(cells, contender=name), "seconds")}
    figure, [axes] = panels(1, "One Sudoku generation at the Qwen3.5-4B shape")
    figure.set_figheight(2.4)
    colours = ["C0" if name.endswith("noise") else "0.65" for name in seconds]
    bars = axes.barh(list(seconds), list(seconds.values()), color=colours)
    axes.bar_label(bars, [f"{int(value + 0.5):,}" for value in seconds.values()], padding=3)
    axes.set(xlabel="H100-seconds")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.grid(False)
    return figure


def latency(cells: pd.DataFrame) -> Figure | None:
    if not column(cells, "latency"):
        return None
    cells = cells.dropna(subset="latency").sort_values("latency")
    figure, [axes] = panels(1, "A generation with a slow environment")
    for contender, own in cells.groupby("contender"):
        label = f"{NAMES[str(contender)]}: {own['members'].iloc[0] * own['problems'].iloc[0]:.0f} episodes"
        axes.plot(own["latency"], own["seconds"], marker="o", label=label)
    axes.set(xlabel="seconds that an environment step takes", ylabel="seconds", ylim=(0, None))
    axes.set_title(_origin(cells), fontsize="small")
    return with_legend(figure)
