"""The tables and figures of heuristic design. A cost is lower for a better program, so values and sizes are negated."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from analysis.data import NOT_RUN, column, estimate, interval, published, read, where
from analysis.report import Table, panels, with_legend

NAMES = {
    "sample": "Sample",
    "sample_es": "Sample + ES",
    "eoh": "EoH",
    "eoh_es": "EoH + ES",
    "eoh_noise_only": "EoH + noise, no updates",
    "eoh_constant_sigma": "EoH + ES, constant sigma",
    "eoh_cool": "EoH, temperature 0.6",
    "eoh_hot": "EoH, temperature 1.5",
}
MATCH = ["method", "budget", "problem", "set"]
PAPER_MODEL = "Llama-3.1-8B-Instruct"
DIGITS = {"asp": 1, "kp": 5}


def load(results: Path, scale: str, name: str) -> pd.DataFrame:
    return read(results / "heuristics" / scale / f"{name}.csv")


def paper_costs(*tables: str) -> pd.DataFrame:
    rows = published("heuristics").query("table in @tables")
    sign = rows["metric"].isin(["total_value", "set_size"]).map({True: -1, False: 1})
    budget = rows["budget"].fillna(1000).astype(int)  # Table 18 names none
    return rows.assign(cost=sign * rows["value"], set=[f"N={n}" for n in rows["n"]], budget=budget)


def compare(without: pd.DataFrame, with_es: pd.DataFrame, digits: int = 3) -> dict[str, str]:
    """A paired t-test, since the two searches of one seed share their random draws."""
    pairs = without.merge(with_es, on="seed") if len(without) and len(with_es) else pd.DataFrame()
    if pairs.empty:
        return dict.fromkeys(("Without ES", "With ES", "Gain", "p", "ES"), NOT_RUN)
    costs = {"Without ES": _cost(pairs["cost_x"], digits), "With ES": _cost(pairs["cost_y"], digits)}
    gains = pairs["cost_x"] - pairs["cost_y"]
    obstacles = {
        "budgets differ": (pairs["candidates_x"] != pairs["candidates_y"]).any(),
        "a search failed": gains.isna().any(),  # leaving it out would flatter the method that fails
        "one seed": len(gains) < 2,
    }
    if reason := next((name for name, holds in obstacles.items() if holds), None):
        return costs | {"Gain": "-", "p": "-", "ES": f"no test: {reason}"}
    mean, half = interval(gains)
    p = stats.ttest_1samp(gains, 0).pvalue if half > 1e-9 else float(mean == 0)
    verdict = "ties" if p >= 0.05 else "wins" if mean > 0 else "loses"
    return costs | {"Gain": estimate(gains.tolist(), digits=digits), "p": f"{p:.3f}", "ES": verdict}


def comparisons(scores: pd.DataFrame, beside_the_paper: bool) -> Table | None:
    """The paper's 36 in its order, if asked for, and then any others that were run."""
    theirs, rows = paper_costs("table5", "table15"), []
    keys = [*MATCH, "model", "noise"]
    wanted = [theirs.assign(noise="independent")] if beside_the_paper else []
    wanted += [] if scores.empty else [scores[scores["set"] != "train"]]
    for at in (dict(zip(keys, key, strict=True)) for key in _distinct(wanted, keys) if key[0].endswith("_es")):
        plain = at | {"method": at["method"].removesuffix("_es"), "noise": None}
        row = {"Search": _name(at | {"method": plain["method"]}), "Budget": str(at["budget"]), "Test set": _set(at)}
        for title, side in (("Paper, without", plain), ("Paper, with", at)) if beside_the_paper else ():
            row[title] = _published(where(theirs, **{key: side[key] for key in (*MATCH, "model")}))
        rows.append(row | compare(where(scores, **plain), where(scores, **at), DIGITS.get(at["problem"], 3)))
    tally = ", ".join(f"{verdict} {count}" for verdict, count in Counter(row["ES"] for row in rows).items())
    caption = (
        "Test cost of the best program (lower is better) and what ES takes off it: mean ± 95% interval over n seeds, "
        "with a two-sided paired t-test. A difference with p of 0.05 or more is a tie, and one comparison in twenty "
        f"passes by chance. asp N=15 is also the training instance. ES: {tally}."
    )
    return Table(caption, rows) if rows else None


def ablations(scores: pd.DataFrame) -> Table:
    rows = []
    for theirs in paper_costs("table16", "table17", "table18").to_dict("records"):
        at = {key: theirs[key] for key in (*MATCH, "model")}
        ours = where(scores, **at)
        ours = ours if ours.empty else ours[ours["noise"] != "shared"]
        row = {"Table": theirs["table"].removeprefix("table"), "Method": NAMES[at["method"]], "Test set": _set(at)}
        cost = NOT_RUN if ours.empty else _cost(ours["cost"], DIGITS.get(at["problem"], 3))
        rows.append(row | {"Paper": f"{theirs['cost']:.10g}", "Ours": cost})
    caption = (
        "Test cost after 1,000 candidates, as in Tables 16 to 18 of the paper, whose Table 18 seems to give the "
        "knapsack's training cost. Ours is the mean ± 95% interval over n seeds."
    )
    return Table(caption, rows)


def validity(progress: pd.DataFrame) -> Table | None:
    rows = []
    for at, batches in _searches(progress):
        late = batches["generation"] > batches["generation"].max() / 2
        row = {"Search": _name(at), "Problem": at["problem"], "Budget": str(at["budget"])}
        row["Candidates a search"] = f"{batches['candidates'].sum() / batches['seed'].nunique():g}"
        for title, part in (("Valid", batches), ("First half", batches[~late]), ("Second half", batches[late])):
            totals = part.groupby("seed")[["valid", "candidates"]].sum()
            row[title] = estimate((totals["valid"] / totals["candidates"]).tolist(), 0.01)
        rows.append(row | {"Updates": f"{batches['updated'].sum() / batches['seed'].nunique():.1f}"})
    caption = "Valid programs (%), in all and by half of the generations: mean ± 95% interval over n seeds."
    return Table(caption, rows) if rows else None


def best_so_far(progress: pd.DataFrame) -> Figure | None:
    if progress.empty:
        return None
    problems = list(progress["problem"].unique())
    figure, row = panels(len(problems), "Best training cost so far: each seed, and their mean", sharey=False)
    for at, batches in _searches(progress):
        axes, colour = row[problems.index(at["problem"])], f"C{list(NAMES).index(at['method'])}"
        curves = batches.pivot(index="spent", columns="seed", values="best_cost")
        axes.plot(curves, color=colour, alpha=0.25, linewidth=1, drawstyle="steps-post")
        axes.plot(curves.mean(axis=1, skipna=False), color=colour, drawstyle="steps-post", label=_name(at))
        axes.set(title=at["problem"], xlabel="Candidates")
    return with_legend(figure)


def evaluators(timings: pd.DataFrame) -> Table | None:
    rows = [
        {"Problem": row["problem"], "Heuristic": row["heuristic"], "Cost": f"{row['cost']:.10g}"}
        | {"Reference's cost": row["reference_cost"], "Seconds": f"{row['seconds']:.3f}"}
        | {"Reference's seconds": f"{row['reference_seconds']:g}"}
        | {"Speed-up": f"{row['reference_seconds'] / row['seconds']:.1f}"}
        for row in timings.to_dict("records")
    ]
    caption = (
        "Scoring one program on the training set, with a warm sandbox. The reference's figures are from the authors' "
        "evaluators on the same kind of processor, and were not measured in this run."
    )
    return Table(caption, rows) if rows else None


def _distinct(tables: list[pd.DataFrame], keys: list[str]) -> list[tuple[Any, ...]]:
    return list(dict.fromkeys(key for table in tables for key in zip(*(table[k] for k in keys), strict=True)))


def _searches(progress: pd.DataFrame) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    keys = ["problem", "budget", "model", "method", "noise"]
    for key, batches in () if progress.empty else progress.fillna({"noise": ""}).groupby(keys, sort=False):
        yield dict(zip(keys, key, strict=True)), batches


def _name(at: dict[str, Any]) -> str:
    notes = [at[key] for key, usual in (("model", PAPER_MODEL), ("noise", "independent")) if at[key] not in (usual, "")]
    return NAMES[at["method"]] + (f" ({', '.join(notes)})" if notes else "")


def _set(at: dict[str, Any]) -> str:
    return f"{at['problem']} {at['set']}"


def _cost(costs: pd.Series, digits: int) -> str:
    failed = costs.isna().sum()
    return f"{failed} of {len(costs)} failed" if failed else estimate(costs.tolist(), digits=digits)


def _published(rows: pd.DataFrame) -> str:
    return next((f"{cost:.10g}" for cost in column(rows, "cost")), "-")
