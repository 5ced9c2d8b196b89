"""Time to success on the quickstart, and the comparisons behind the defaults."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from analysis.data import INTERVALS, by_run, column, estimate, read, where
from analysis.report import Table, panels

GOAL = 0.9
NAMES = {
    "es": "ES",
    "grpo": "GRPO",
    "es_focus": "ES with es.focus=16",
    "es_0.1": "ES of release 0.1",
}


def load(results: Path, table: str) -> pd.DataFrame:
    return read(results / "quickstart" / "desk" / f"{table}.csv")


def _curves(rows: pd.DataFrame) -> pd.DataFrame:
    """The generations that were evaluated, each with the seconds of training up to it."""
    rows = rows.sort_values("generation", kind="stable")
    return rows.assign(seconds=rows.fillna({"seconds": 0}).groupby("seed")["seconds"].cumsum()).dropna(subset="success")


def _mean_curve(rows: pd.DataFrame) -> pd.DataFrame:
    return _curves(rows).groupby("generation")[["seconds", "success"]].mean()


def seconds_to_goal(curve: pd.DataFrame) -> float | None:
    """Where the line between two evaluations first reaches the goal."""
    if not len(reached := np.flatnonzero(curve["success"] >= GOAL)):
        return None
    around = curve.iloc[max(reached[0] - 1, 0) : reached[0] + 1]
    return float(np.interp(GOAL, around["success"], around["seconds"]))


def race(rows: pd.DataFrame) -> Table | None:
    lines = []
    for contender, name in NAMES.items():
        if (own := where(rows, contender=contender)).empty:
            continue
        runs, curve = by_run(own, ["seed"]), _mean_curve(own)
        seconds = seconds_to_goal(curve)
        to_goal = "not reached" if seconds is None else f"{seconds:.0f}"
        lines.append(
            {
                "Method": name,
                "Success (%)": estimate(column(runs, "success"), 0.01),
                "Worst seed (%)": f"{runs['success'].min() * 100:.1f}",
                "Drift": estimate(column(runs, "drift"), digits=3),
                "Training (s)": estimate(column(runs, "seconds"), digits=0),
                "To 90% (s)": to_goal if len(curve) > 2 else "-",
                "Whole command (s)": estimate(column(runs, "command_seconds"), digits=0),
                "Peak memory (GB)": f"{runs['peak_memory_bytes'].max() / 1e9:.2f}",
            }
        )
    caption = "The quickstart on held-out episodes. The time to 90% is read off the mean curve."
    return Table(f"{caption} Drift is in nats a token. {INTERVALS}", lines) if lines else None


def success_by_seconds(rows: pd.DataFrame) -> Figure | None:
    """The README's figure."""
    runs = {NAMES[name]: own for name in ("es", "grpo") if not (own := where(rows, contender=name)).empty}
    if not runs:
        return None
    figure, [curves, memory] = panels(2, "The quickstart: SmolLM2-135M on two CPU cores", sharey=False)
    figure.set_size_inches(8, 3.6)
    figure.axes[0].get_gridspec().set_width_ratios([3, 1])  # type: ignore[union-attr]
    for index, (name, own) in enumerate(runs.items()):
        colour, mean = f"C{index}", _mean_curve(own)
        for _, seed in _curves(own).groupby("seed"):
            curves.plot(seed["seconds"], seed["success"] * 100, color=colour, alpha=0.25, linewidth=1)
        label = f"{name}, mean of {own['seed'].nunique()} seeds"
        curves.plot(mean["seconds"], mean["success"] * 100, color=colour, marker="o", label=label)
        memory.bar_label(memory.bar(name, own["peak_memory_bytes"].max() / 1e9, color=colour), fmt="%.1f")
    curves.set(xlabel="seconds of training", ylabel="held-out success (%)", xlim=(0, None), ylim=(None, 101))
    curves.legend(loc="lower right", frameon=False)
    memory.set(ylabel="peak memory (GB)")
    memory.margins(y=0.12)
    memory.grid(False)
    return figure


def comparison(rows: pd.DataFrame, caption: str) -> Table | None:
    if rows.empty:
        return None
    lines = [
        {
            "Contender": str(contender),
            "Reward before": f"{own['reward_before'].mean():.2f}",
            "Reward": estimate(column(own, "reward"), digits=2),
            "Success (%)": estimate(column(own, "success"), 0.01),
            "Drift": f"{own['drift'].mean():.2f}",
        }
        for contender, own in rows.groupby("contender")
    ]
    return Table(f"{caption} Scores are on validation problems. {INTERVALS}", lines)
