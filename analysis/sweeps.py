"""A table and learning curves for any folder of runs, such as that of `esopt train -m`."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from analysis.data import by_run, column, estimate, where
from analysis.report import Table, panels, with_legend
from esopt import read_sweep


def load(root: Path) -> pd.DataFrame:
    runs = pd.DataFrame(read_sweep(root))
    return runs.assign(**{name: pd.to_numeric(runs[name]) for name in runs.columns if name not in ("setting", "run")})


def _score(runs: pd.DataFrame) -> tuple[str, str, float]:
    return ("success", "Success (%)", 0.01) if column(runs, "success") else ("reward", "Reward", 1)


def table(runs: pd.DataFrame) -> Table:
    (name, label, unit), last, rows = _score(runs), by_run(runs, ["run"]), []
    last["finished"] = (last["generation"] == last["planned_generations"]) & last["reward"].notna()
    for setting in dict.fromkeys(runs["setting"]):
        finished, digits = where(last, setting=setting, finished=True), 1 if name == "success" else 3
        start = where(runs[runs["run"].isin(column(finished, "run"))], generation=0)
        rows.append(
            {
                "Setting": setting,
                f"{label} before": estimate(column(start, name), unit, digits),
                f"{label} after": estimate(column(finished, name), unit, digits),
                "TFLOPs": estimate(column(finished, "flops"), 1e12, 2),
                "Seconds": estimate(column(finished, "seconds")),
                "Peak GB": estimate(column(finished, "peak_memory_bytes"), 1e9, 2),
                "Unfinished runs": str(len(where(last, setting=setting, finished=False))),
            }
        )
    return Table("Held-out scores and costs of the finished runs: mean ± 95% interval over n runs.", rows)


def learning_curves(runs: pd.DataFrame) -> Figure:
    name, label, unit = _score(runs)
    figure, [axes] = panels(1, "Held-out scores during training: the mean over runs, and their range")
    for setting, own in runs.dropna(subset=name).groupby("setting", sort=False):
        curve = own.groupby("generation")[name].agg(["mean", "min", "max"]) / unit
        [line] = axes.plot(curve["mean"], marker=".", label=str(setting).replace("$", r"\$")[:100])
        axes.fill_between(curve.index, curve["min"], curve["max"], color=line.get_color(), alpha=0.1, lw=0)
    axes.set(xlabel="generation", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.set_figheight(4 + 0.22 * runs["setting"].nunique())
    return with_legend(figure)
