"""Figures of memory and seconds: by method, as one thing varies, and as ES trades one for the other."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from analysis.data import column, published, where
from analysis.efficiency import extrapolated
from analysis.report import panels, plain, with_legend

METHODS = {"inference": ("Inference", "0.5"), "es": ("ES", "C0"), "grpo": ("GRPO", "C1"), "ppo": ("PPO", "C3")}
AXES = {"horizon": "horizon", "population": "population, or episodes on each problem", "model": "GB of weights"}
PARTS = {"weights": "#1f4e79", "optimiser state, gradients and copies": "#e69f00", "the rest": "#9ecae1"}
# What training keeps for a bfloat16 parameter, in bytes, as baselines/costs.py counts it.
TRAINING_BYTES = {"grpo": 18, "ppo": 32}

Bar = tuple[str, list[float], str]  # a label, the bytes of its parts, and a remark


def _stack(axes: Axes, bars: list[Bar]) -> None:
    for place, (_, parts, remark) in enumerate(bars):
        left = 0.0
        for (name, colour), size in zip(
            PARTS.items() if parts[1:] else [("the paper's total", "0.65")], parts, strict=True
        ):
            axes.barh(place, size / 1e9, left=left, color=colour, label=name)
            left += size / 1e9
        axes.annotate(f"{left:.1f}{remark}", (left, place), (3, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(bars)), [label for label, _, _ in bars])
    axes.set(xlabel="peak memory (GB)", xlim=(0, 1.4 * max(sum(parts) for _, parts, _ in bars) / 1e9))
    axes.invert_yaxis()
    axes.grid(False)


def _name(model: str) -> str:
    return plain(model.rpartition("/")[2].removesuffix("-Instruct"))


def _origin(rows: pd.DataFrame) -> str:
    return plain(
        "{} in {} on {}".format(*(", ".join(dict.fromkeys(column(rows, k))) for k in ("task", "dtype", "hardware")))
    )


def by_method(study: pd.DataFrame) -> Figure | None:
    """At the first model and population, and the longest horizon."""
    if (rows := where(study, axis="horizon", status="measured")).empty:
        return None
    rows = rows.drop_duplicates("method", keep="last")
    first = rows.iloc[0]
    turns = first["turns"] / first["episodes"]
    work = f"{_name(first['model'])}, {first['episodes']:.0f} episodes of {turns:.3g} turns"
    figure, [axes] = panels(1, f"One generation: {work}\n{_origin(rows)}")
    bars = []
    for row in rows.to_dict("records"):
        fixed = [row["weight_bytes"], row["optimizer_bytes"]]
        bars.append((METHODS[row["method"]][0], [*fixed, row["peak_memory_bytes"] - sum(fixed)], ""))
    _stack(axes, bars)
    figure.set_figheight(3.2)
    return with_legend(figure)


def beside_the_paper(cells: pd.DataFrame, counted: pd.DataFrame) -> Figure:
    theirs = where(published("sudoku"), model="Qwen3.5-4B", metric="gpu_memory_gb")

    def paper(name: str, method: str) -> list[Bar]:
        return [(f"{name}, the paper", [gb * 1e9], "") for gb in column(where(theirs, method=method), "value")]

    def sudoku(name: str, table: pd.DataFrame, peak: str, remark: str) -> list[Bar]:
        return [(name, [r["weight_bytes"], 0, r[peak] - r["weight_bytes"]], remark) for r in table.to_dict("records")]

    bars = paper("ES", "esopt")
    bars += sudoku(
        "ES, the published procedure", where(cells, workload="sudoku", contender="reference"), "peak_memory_bytes", ""
    )
    for workload, name in (("sudoku", "ES, esopt's default"), ("sudoku_12gb", "ES, held to a 12 GB card")):
        measured = sudoku(name, where(cells, workload=workload, contender="low_rank"), "peak_memory_bytes", "")
        bars += measured or sudoku(
            name, where(counted, workload=workload), "estimated_peak_bytes", " (counted on a CPU)"
        )
    for method, in_paper in (("grpo", "grpo_a"), ("ppo", "ppo")):
        bars += paper(METHODS[method][0], in_paper)
        weights, peak = (extrapolated(cells, method, name) for name in ("weight_bytes", "peak_memory_bytes"))
        if weights and peak:
            state = weights / 2 * TRAINING_BYTES[method]
            bars.append(
                (f"{METHODS[method][0]}, ours on one GPU", [weights, state, peak - weights - state], " (extrapolated)")
            )
    figure, [axes] = panels(1, "GPU memory for Sudoku at the Qwen3.5-4B shape")
    _stack(axes, bars)
    figure.set_size_inches(8, 3.8)
    return with_legend(figure)


def against(study: pd.DataFrame, axis: str) -> Figure | None:
    rows, x = where(study, axis=axis), "weight_bytes" if axis == "model" else axis
    if len(set(column(rows, x))) < 2:
        return None
    rows, unit = rows.sort_values(x), 1e9 if axis == "model" else 1
    first = rows.iloc[0].dropna()
    held = [
        _name(first[key]) if key == "model" else f"{key} {first[key]:.0f}"
        for key in AXES
        if key != axis and key in first
    ]
    title = f"One generation at {' and '.join(held)}, timed once\n{_origin(rows)}"
    figure, (memory, seconds) = panels(2, title, sharey=False)
    for method, (name, colour) in METHODS.items():
        if not (own := where(rows, method=method, status="measured")).empty:
            memory.plot(own[x] / unit, own["peak_memory_bytes"] / 1e9, "o-", color=colour, label=name)
            seconds.plot(own[x] / unit, own["seconds"], "o-", color=colour)
        if not (large := where(rows, method=method, status="does not fit")).empty:
            label = f"{name}: does not fit, estimated"
            memory.plot(large[x] / unit, large["planned_bytes"] / 1e9, "o", color=colour, fillstyle="none", label=label)
    ticks = rows.drop_duplicates(x)
    names = [f"{value / unit:.3g}" for value in ticks[x]]
    if axis == "model":
        names = [f"{gb}\n{_name(name)[-14:]}" for gb, name in zip(names, ticks["model"], strict=True)]
    for axes, label in ((memory, "peak memory (GB)"), (seconds, "seconds")):
        axes.set(xlabel=AXES[axis], ylabel=label, xscale="log", ylim=(0, None))
        axes.set_xticks(ticks[x] / unit, names, fontsize="small")
        axes.xaxis.set_minor_locator(NullLocator())
    return with_legend(figure)


def time_for_memory(study: pd.DataFrame, counted: pd.DataFrame) -> Figure | None:
    curves = []
    if not (rows := where(study, axis="rows", status="measured")).empty:
        title = f"Measured, by batch.rows\n{_name(rows['model'].iloc[0])}, {rows['episodes'].iloc[0]:.0f} episodes"
        curves.append((title, rows["peak_memory_bytes"], rows["seconds"], rows["rows"]))
    if not (rows := where(counted, workload="sudoku_by_rows")).empty:
        title = "Counted and estimated, by batch.rows\nSudoku at the 4B shape on an H100"
        curves.append((title, rows["estimated_peak_bytes"], rows["estimated_seconds"], rows["most_rows"]))
    if not curves:
        return None
    figure, row = panels(len(curves), "ES trades time for memory", sharey=False)
    for axes, (title, peaks, seconds, labels) in zip(row, curves, strict=True):
        axes.plot(peaks / 1e9, seconds, "o-")
        for peak, time, label in zip(peaks / 1e9, seconds, labels, strict=True):
            axes.annotate(f"{label:.0f}", (peak, time), (4, 5), textcoords="offset points")
        axes.set(xlabel="peak memory (GB)", ylabel="seconds of a generation", ylim=(0, 1.15 * seconds.max()))
        axes.set_title(title, fontsize="medium")
        axes.margins(x=0.12)
    return figure
