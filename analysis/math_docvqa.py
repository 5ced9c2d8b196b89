"""The Math and DocVQA tables."""

from pathlib import Path

import pandas as pd

from analysis.data import INTERVALS, PUBLISHED, by_run, column, estimate, read, single, where
from analysis.report import Table

NAMES = {"base": "Base", "grpo": "GRPO", "es": "Agentic ESOpt", "coevolution": "ES and skill, co-evolved"}
TESTS = {"arithmetic": "Arithmetic", "dapo": "DAPO", "aime": "AIME 2026", "docvqa": "DocVQA"}
METRICS = {"accuracy": "Mean@4", "pass": "Pass@4", "mean": "ANLS Mean@4", "max": "ANLS Max@4"}
NOTES = {
    "math": "The marked figures are from samples chosen after the test; the authors' two whole runs gave a Mean@4 of "
    "76.5 and 75.5 on DAPO, and 68.3 and 70.0 on AIME.",
    "docvqa": "The marked figures are below the ANLS Max@4 of their row, so they were not counted by ANLS > 0.5 as "
    "ours are.",
}


def _load(results: Path, scale: str, name: str) -> pd.DataFrame:
    table = read(results / "math_docvqa" / scale / f"{name}.csv")
    if table.empty:
        return table
    return table.assign(model=table["model"].str.rpartition("/")[2], analyst=table["analyst"].fillna(""))


def _name(method: str, analyst: str) -> str:
    return NAMES[method] + (f" + skill ({analyst})" if analyst else "")


def table_3(results: Path, task: str) -> Table:
    """A row for each of the paper's, and under it one for each analyst that we ran it with."""
    theirs, ours = where(read(PUBLISHED / "math_docvqa.csv"), table="table3"), _load(results, "paper", "scores")
    tests, metrics = (("dapo", "aime"), ("accuracy", "pass")) if task == "math" else (("docvqa",), tuple(METRICS))
    rows = []
    for model, method, skill in dict.fromkeys(zip(theirs["model"], theirs["method"], theirs["skill"], strict=True)):
        runs = where(ours, task=task, model=model, method=method)
        analysts = sorted({name for name in column(runs, "analyst") if bool(name) == skill}) or [None]
        for analyst in analysts:
            row = {"Method": _name(method, analyst or "") + " + skill" * (skill and not analyst), "Model": model}
            for test in tests:
                for metric in metrics:
                    percent = metric in ("accuracy", "pass")
                    key = metric + "_pct" * percent
                    figure = where(theirs, model=model, method=method, skill=skill, test=test, metric=key)
                    values = column(where(runs, analyst=analyst, test=test), metric)
                    title, digits = f"{TESTS[test]} {METRICS[metric]}".removeprefix("DocVQA "), 1 if percent else 4
                    row[f"{title}, paper"] = single(column(figure, "value"), 1, digits) + "*" * figure["note"].count()
                    row[f"{title}, ours"] = estimate(values, 0.01 if percent else 1, digits)
            rows.append(row)
    return Table(f"As in Table 3 of the paper, which has one run a cell. {NOTES[task]} {INTERVALS}", rows)


def scores(results: Path, scale: str) -> Table | None:
    """Everything that was run, with what its training cost."""
    if (scored := _load(results, scale, "scores")).empty:
        return None
    training, keys = _load(results, scale, "training"), ["task", "model", "method", "analyst", "seed"]
    if not training.empty:
        training["played"] = training.groupby(keys)["episodes"].transform("sum")
    runs, rows = by_run(training, keys), []
    for (test, model, method, analyst), group in scored.groupby(["test", "model", "method", "analyst"]):
        trained = where(runs, task=group["task"].iloc[0], model=model, method=method)
        trained = where(trained, analyst=analyst) if method == "coevolution" else trained
        row = {"Test": TESTS[str(test)], "Model": str(model), "Method": _name(str(method), str(analyst))}
        row |= {METRICS[name]: estimate(column(group, name), 0.01) for name in ("accuracy", "pass")}
        for name in ("mean", "max"):
            row[METRICS[name]] = estimate(column(group, name), digits=3) if test == "docvqa" else "-"
        row["Skill edits"] = ", ".join(f"{edits:.0f}" for edits in column(group, "skill_edits")) or "-"
        for title, name, unit in (("Training episodes", "played", 1), ("TFLOPs", "flops", 1e12)):
            row[title] = "-" if trained.empty else f"{trained[name].mean() / unit:.0f}"
        rows.append(((list(TESTS).index(str(test)), model, bool(analyst), list(NAMES).index(str(method))), row))
    caption = "Mean@4 and Pass@4 (%) on held-out problems. In brackets is the skill's analyst. FLOPs are estimates."
    note = "" if scale == "paper" else " A small model and budget: not comparable with the paper."
    return Table(f"{caption}{note} {INTERVALS}", [row for _, row in sorted(rows, key=lambda pair: pair[0])])
