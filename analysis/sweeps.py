"""The table and summary of any folder of runs, such as that of `esopt train -m`."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from analysis.data import PERCENT, POSITIVE, UNBOUNDED, by_run, column, estimate, meaningful_interval, where
from analysis.report import Table
from esopt import read_sweep


class Quantity(NamedTuple):
    column: str
    label: str
    unit: float
    digits: int
    bounds: tuple[float, float]

    def values(self, runs: pd.DataFrame) -> list[float]:
        return [value / self.unit for value in column(runs, self.column)]

    def estimate(self, runs: pd.DataFrame) -> str:
        return estimate(column(runs, self.column), self.unit, self.digits, self.bounds)


SUCCESS, REWARD = Quantity("success", "Success (%)", 0.01, 1, PERCENT), Quantity("reward", "Reward", 1, 3, UNBOUNDED)
COSTS = (
    Quantity("flops", "TFLOPs", 1e12, 2, POSITIVE),
    Quantity("seconds", "Seconds", 1, 1, POSITIVE),
    Quantity("peak_memory_bytes", "Peak GB", 1e9, 2, POSITIVE),
)


def load(root: Path) -> pd.DataFrame:
    """A row for each generation of each run, in the order of the swept values."""
    rows = sorted(read_sweep(root), key=lambda row: [in_order(value) for value in row["swept"].values()])
    runs = pd.DataFrame(rows)
    numbers = runs.columns.difference(["setting", "swept", "run"])
    return runs.assign(**{name: pd.to_numeric(runs[name]) for name in numbers})


def in_order(value: object) -> list[tuple[float, str]]:
    """A key by which numbers sort as numbers, also inside a name."""
    if isinstance(value, int | float):
        return [(value, "")]
    return [
        (int(part), "") if part.isdecimal() else (float("inf"), part) for part in re.findall(r"\d+|\D+", str(value))
    ]


def score(runs: pd.DataFrame) -> Quantity:
    """Success, unless it is blank or tells no two evaluations apart."""
    successes, rewards = (set(column(runs, name)) for name in ("success", "reward"))
    return SUCCESS if len(successes) > 1 or (successes and len(rewards) < 2) else REWARD


def finished(runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each run that has its last evaluation."""
    last = by_run(runs, ["run"])
    return last[(last["generation"] == last["planned_generations"]) & last["reward"].notna()]


def _settings(runs: pd.DataFrame) -> list[tuple[str, pd.DataFrame, pd.DataFrame, int]]:
    """Each setting, the ends and the starts of its finished runs, and the number of its other runs."""
    found, ends = [], finished(runs)
    for setting, own in runs.groupby("setting", sort=False):
        last = where(ends, setting=setting)
        start = where(own[own["run"].isin(last["run"])], generation=0)
        found.append((str(setting), last, start, own["run"].nunique() - len(last)))
    return found


def table(runs: pd.DataFrame) -> Table:
    scored = score(runs)
    rows = [
        {
            "Setting": setting,
            f"{scored.label} before": scored.estimate(start),
            f"{scored.label} after": scored.estimate(last),
        }
        | {cost.label: cost.estimate(last) for cost in COSTS}
        | {"Unfinished runs": str(unfinished)}
        for setting, last, start, unfinished in _settings(runs)
    ]
    caption = (
        "Held-out scores and costs of the finished runs: the mean ± 95% interval over n runs, or else their range."
    )
    return Table(caption, rows)


def summary(runs: pd.DataFrame) -> list[dict[str, Any]]:
    """The table as plain numbers, in the units of the runs' own files."""
    rows = []
    for setting, last, start, unfinished in _settings(runs):
        row = where(runs, setting=setting)["swept"].iloc[0] | {"runs": len(last), "unfinished_runs": unfinished}
        parts = [(f"{q.column}_before", q, start) for q in (SUCCESS, REWARD)]
        for name, quantity, chosen in parts + [(q.column, q, last) for q in (SUCCESS, REWARD, *COSTS)]:
            figures = meaningful_interval(quantity.values(chosen), quantity.bounds)
            mean, half = (None if pd.isna(figure) else float(f"{figure * quantity.unit:.12g}") for figure in figures)
            row |= {name: mean, f"{name}_interval": half}
        rows.append(row)
    return rows
