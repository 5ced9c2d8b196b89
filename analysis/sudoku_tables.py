"""The Sudoku tables. Those at the paper's scale set our figures beside the paper's; smaller scales stand alone."""

from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.data import INTERVALS, UNPUBLISHED, by_run, column, estimate, published, read, single, where
from analysis.report import Table

NAMES = {
    "base": "Base",
    "base_greedy": "Base, greedy",
    "ppo": "PPO",
    "grpo_a": "GRPO-A",
    "grpo_b": "GRPO-B",
    "esopt": "Agentic ESOpt",
    "vanilla_es": "Vanilla ES",
    "esopt_sigma_to_zero": "ES, sigma to 0",
}
ES_METHODS = ("esopt", "vanilla_es", "esopt_sigma_to_zero")
RUN = ["model", "method", "noise", "horizon", "seed"]
PAPER_HORIZONS = (5, 10, 15)


def load(results: Path, scale: str, name: str) -> pd.DataFrame:
    table = read(results / "sudoku" / scale / f"{name}.csv")
    return table if table.empty else table.assign(model=table["model"].str.removeprefix("Qwen/"))


def variants(runs: pd.DataFrame) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each method with each kind of noise that it was run with: its name, and what selects its rows."""
    for method, noise in product(NAMES, (None, "shared", "independent")):
        if not where(runs, method=method, noise=noise).empty:
            yield NAMES[method] + (f" ({noise})" if noise else ""), {"method": method, "noise": noise}


def starts(runs: pd.DataFrame) -> Iterator[tuple[str, dict[str, Any]]]:
    """Likewise each starting model and horizon."""
    for model, horizon in sorted(set(zip(runs["model"], runs["horizon"], strict=True))):
        note = ", no slips" if model.endswith("no-slips") else f", {model}" if "27B" in model else ""
        yield f"H={horizon}{note}", {"model": model, "horizon": horizon}


def _by_start(runs: pd.DataFrame, caption: str, cell: Callable[[pd.DataFrame], str]) -> Table | None:
    if runs.empty:
        return None
    rows = [
        {"Method": name} | {start: cell(where(runs, **variant, **at)) for start, at in starts(runs)}
        for name, variant in variants(runs)
    ]
    note = "" if runs["scale"].iloc[0] == "paper" else " Small models on 6x6 Sudoku: not comparable with the paper."
    return Table(f"{caption}{note} {INTERVALS}", rows)


def trained(runs: pd.DataFrame) -> pd.DataFrame:
    return runs if runs.empty else runs[~runs["method"].str.startswith("base")]


def success(runs: pd.DataFrame) -> Table | None:
    caption = "Success (%) on held-out puzzles after the last generation, by horizon."
    return _by_start(by_run(runs, RUN), caption, lambda rows: estimate(column(rows, "success"), 0.01))


def cost(runs: pd.DataFrame, name: str, unit: float, caption: str) -> Table | None:
    return _by_start(by_run(trained(runs), RUN), caption, lambda rows: estimate(column(rows, name), unit))


def turns(runs: pd.DataFrame) -> Table | None:
    caption = "Turns of a training episode in the last generation. A game with no refused move has H."
    return _by_start(by_run(trained(runs), RUN), caption, lambda r: estimate(column(r, "turns_per_episode"), digits=2))


def _beside_the_paper(
    runs: pd.DataFrame, theirs: pd.DataFrame, ours: Callable[[pd.DataFrame], str]
) -> list[dict[str, str]]:
    """A row for each that the paper has, with its `independent` noise, and one for each other that was run."""
    runs, rows = by_run(runs, RUN), []
    horizons = sorted({*PAPER_HORIZONS, *column(runs, "horizon")})
    for model, method in dict.fromkeys(zip(theirs["model"], theirs["method"], strict=True)):
        for noise in ("independent", "shared") if method in ES_METHODS else (None,):
            chosen = where(runs, model=model, method=method, noise=noise)
            if noise == "shared" and chosen.empty:
                continue
            row = {"Method": NAMES[method] + (" (shared)" if noise == "shared" else ""), "Model": model}
            for horizon in horizons:
                figure = column(where(theirs, model=model, method=method, horizon=horizon), "value")
                row[f"H={horizon}, paper"] = single(figure * (noise != "shared"), missing=UNPUBLISHED)
                row[f"H={horizon}, ours"] = ours(where(chosen, horizon=horizon))
            rows.append(row)
    return rows


def table_1(runs: pd.DataFrame) -> Table:
    theirs = where(published("sudoku"), table="table1", metric="success_pct")
    rows = _beside_the_paper(runs, theirs, lambda chosen: estimate(column(chosen, "success"), 0.01))
    return Table(f"Success (%) by horizon, as in Table 1 of the paper, which has one run a cell. {INTERVALS}", rows)


def _table_2(metric: str) -> pd.DataFrame:
    """It names no GRPO variant. Its hours match the authors' logs of GRPO-A."""
    return where(published("sudoku"), table="table2", metric=metric).replace({"method": {"grpo": "grpo_a"}})


def table_2_flops(runs: pd.DataFrame) -> Table:
    rows = _beside_the_paper(runs, _table_2("eflops"), lambda chosen: estimate(column(chosen, "flops"), 1e18, 2))
    return Table(f"EFLOPs of training, estimated from tokens as in Table 2 of the paper. {INTERVALS}", rows)


def table_2_hours(runs: pd.DataFrame) -> Table:
    def gpu_hours(chosen: pd.DataFrame) -> str:
        return estimate([s * g for s, g in zip(column(chosen, "seconds"), column(chosen, "gpus"), strict=True)], 3600)

    theirs = _table_2("wall_clock_h")
    rows = _beside_the_paper(runs, theirs.assign(value=4 * theirs["value"]), gpu_hours)
    return Table(f"GPU-hours of training. The paper's are the hours of its Table 2 times four H100s. {INTERVALS}", rows)


def populations(runs: pd.DataFrame, beside_the_paper: bool) -> Table | None:
    theirs = where(published("sudoku"), table="table6") if beside_the_paper else pd.DataFrame()
    last, rows = by_run(runs, ["model", "population", "horizon", "seed"]), []
    keys = ("model", "horizon", "population")
    for cell in sorted({cell for t in (theirs, last) for cell in zip(*(column(t, k) for k in keys), strict=True)}):
        at = dict(zip(keys, cell, strict=True))
        row = {"Model": at["model"], "H": f"{at['horizon']:.0f}", "Population": f"{at['population']:.0f}"}
        if not beside_the_paper:
            row["Start"] = estimate(column(where(runs, **at, generation=0), "success"), 0.01)
        for stage, name in (("best", "best_success"), ("final", "success")):
            if beside_the_paper:
                figure = column(where(theirs, **at, metric=f"{stage}_success_pct"), "value")
                row[f"{stage.title()}, paper"] = single(figure, missing=UNPUBLISHED)
            row[stage.title() + ", ours" * beside_the_paper] = estimate(column(where(last, **at), name), 0.01)
        rows.append(row)
    scale = "as in Table 6 of the paper, which has no validation puzzles" if beside_the_paper else "on 6x6 Sudoku"
    caption = (
        f"Success (%) of vanilla ES by population, {scale}. Here the best generation is chosen on validation puzzles."
    )
    return Table(f"{caption} {INTERVALS}", rows) if rows else None
