"""Reads the CSVs, and boils seeds down to a mean with its uncertainty."""

import math
from collections.abc import Iterable
from io import StringIO
from pathlib import Path
from typing import Any

import pandas as pd
from scipy import stats

from analysis import RESULTS
from esopt import read_rows

NOT_RUN, UNPUBLISHED = "not run", "-"
INTERVALS = "Our figures are the mean ± 95% interval over n seeds, or their range where that interval is impossible."
PERCENT, POSITIVE, UNBOUNDED = (0, 100), (0, math.inf), (-math.inf, math.inf)
PUBLISHED = RESULTS / "paper"


def read(path: Path) -> pd.DataFrame:
    """Empty if there is no such file."""
    text = pd.DataFrame(read_rows(path))
    return text if text.empty else pd.read_csv(StringIO(text.to_csv(index=False)), dtype={"commit": str})


def published(name: str) -> pd.DataFrame:
    """A paper's figures, with a column for each key of `setting`."""
    table = read(PUBLISHED / f"{name}.csv")
    settings = [{k: int(v) for k, _, v in (p.partition("=") for p in s.split(";")) if v} for s in table["setting"]]
    return pd.concat([table, pd.DataFrame(settings)], axis=1)


def where(table: pd.DataFrame, /, **values: Any) -> pd.DataFrame:
    """The rows with these values. None stands for a blank."""
    for column, value in values.items():
        if table.empty:
            break
        table = table[table[column].isna() if value is None else table[column] == value]
    return table


def column(table: pd.DataFrame, name: str) -> list[Any]:
    """Without its blanks."""
    return table[name].dropna().tolist() if name in table else []


def by_run(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """From a row for each generation to one for each run: its last generation, with the totals of its costs."""
    if table.empty:
        return table
    table = table.sort_values("generation", kind="stable")
    runs = table.groupby(keys, dropna=False, sort=False)
    totals = {name: runs[name].transform("sum", min_count=1) for name in ("flops", "seconds") if name in table}
    peak = {name: runs[name].transform("max") for name in ("peak_memory_bytes",) if name in table}
    return table.assign(**totals, **peak).drop_duplicates(keys, keep="last").sort_index()


def interval(values: Iterable[float]) -> tuple[float, float]:
    """The mean, and the half-width of its 95% interval by Student's t, which is NaN for a single value."""
    series = pd.Series(list(values), dtype=float)
    if len(series) < 2:
        return series.mean(), math.nan
    return series.mean(), stats.t.ppf(0.975, len(series) - 1) * series.std() / len(series) ** 0.5


def meaningful_interval(values: Iterable[float], bounds: tuple[float, float]) -> tuple[float, float]:
    """The half-width is NaN too where the interval would include impossible values, since then its model is wrong."""
    mean, half = interval(values)
    return mean, half if bounds[0] <= mean - half and mean + half <= bounds[1] else math.nan


def estimate(values: list[float], unit: float = 1, digits: int = 1, bounds: tuple[float, float] | None = None) -> str:
    """Such as `62.5 ± 4.1 (n=3)`, from a value for each seed. A `unit` of 0.01 makes it a percentage."""
    if not values:
        return NOT_RUN
    scaled = [value / unit for value in values]
    mean, half = meaningful_interval(scaled, bounds or (PERCENT if unit == 0.01 else UNBOUNDED))
    if not math.isnan(half):
        return f"{mean:.{digits}f} ± {half:.{digits}f} (n={len(values)})"
    spread = f"{min(scaled):.{digits}f} to {max(scaled):.{digits}f}, " if values[1:] else ""
    return f"{mean:.{digits}f} ({spread}n={len(values)})"


def single(values: list[float], unit: float = 1, digits: int = 2, missing: str = NOT_RUN) -> str:
    return f"{values[0] / unit:.{digits}f}" if values else missing
