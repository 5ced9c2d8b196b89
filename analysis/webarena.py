"""Table 4 beside the paper's, the same four rows on MiniWoB++, and what became of every episode."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from analysis.data import NOT_RUN, PUBLISHED, column, estimate, read, single, where
from analysis.report import Table, panels, with_legend

ROWS = {  # the weights, and whether there is a skill
    "No Skill": ("base", False),
    "Trace2Skill": ("base", True),
    "Agentic ESOpt + No Skill": ("es", False),
    "Agentic ESOpt + Trace2Skill": ("es", True),
}
SITES = {"reddit": "Reddit", "gitlab": "GitLab", "shopping_admin": "CMS", "map": "Map", "shopping": "OSS", "all": "All"}
OUTCOMES = {
    "scored": "Scored",
    "failed_timeout": "Timed out",
    "failed_context": "Overflowed",
    "failed_exception": "Raised",
    "lost_browser": "Lost: browser",
    "lost_site": "Lost: site",
    "lost_judge": "Lost: judge",
    "lost_other": "Lost: other",
}
MODEL = "Qwen3.5-27B"
PASSES = "Ours are the mean ± 95% interval over n passes over the test, of all seeds."


def load(results: Path, scale: str, name: str) -> pd.DataFrame:
    table = read(results / "webarena" / scale / f"{name}.csv")
    if "analyst" in table:  # runs that differ only in their analyst share the rows with no skill
        table = table.assign(analyst=table["analyst"].where(table["skill"]).fillna(""))
        table = table.drop_duplicates(["task", "model", "method", "seed", "analyst", "pass", "site"], keep="last")
    return table if table.empty else table.assign(model=table["model"].str.rpartition("/")[2])


def _rows(scores: pd.DataFrame) -> Iterator[tuple[dict[str, str], pd.DataFrame]]:
    """The labels and scores of each row that was run."""
    for task, model in dict.fromkeys(zip(column(scores, "task"), column(scores, "model"), strict=True)):
        for name, (method, skill) in ROWS.items():
            chosen = where(scores, task=task, model=model, method=method, skill=skill)
            for analyst in dict.fromkeys(column(chosen, "analyst")):
                labels = {"Task": task, "Model": model, "Method": name + (f" (by {analyst})" if analyst else "")}
                yield labels, where(chosen, analyst=analyst)


def table_4(scores: pd.DataFrame) -> Table:
    theirs, rows = where(read(PUBLISHED / "webarena.csv"), table="table4"), []
    for model, name in dict.fromkeys(zip(theirs["model"], theirs["method"], strict=True)):
        figures = where(theirs, model=model, method=name)
        cells = {title: single(column(where(figures, setting=site), "value")) for site, title in SITES.items()}
        cells["All"] += f" ± {single(column(figures, 'std'))}"
        rows.append({"Model": model, "Method": name, "Source": "paper"} | cells)
        if model == MODEL and where(scores, model=model, method=ROWS[name][0], skill=ROWS[name][1]).empty:
            rows.append({"Model": model, "Method": name, "Source": "ours"} | dict.fromkeys(cells, NOT_RUN))
    for labels, chosen in _rows(scores):
        cells = {title: estimate(column(where(chosen, site=site), "success"), 0.01) for site, title in SITES.items()}
        rows.append({"Model": labels["Model"], "Method": labels["Method"], "Source": "ours"} | cells)
    rows.sort(key=lambda row: (row["Model"], list(ROWS).index(row["Method"].partition(" (")[0])))
    caption = "Success (%) on WebArena-Lite, as in Table 4 of the paper, whose ± is a standard deviation of 3 passes."
    return Table(f"{caption} {PASSES}", rows)


def success(scores: pd.DataFrame) -> Table | None:
    rows = [
        labels
        | {
            "Success": estimate(column(chosen, "success"), 0.01),
            "Each pass": ", ".join(f"{100 * value:.1f}" for value in column(chosen, "success")),
            "Skill lines": ", ".join(f"{lines:.0f}" for lines in column(chosen, "skill_lines")) or "-",
        }
        for labels, chosen in _rows(where(scores, site="all"))
    ]
    caption = "Success (%) on held-out MiniWoB++ problems: not comparable with the paper."
    return Table(f"{caption} {PASSES}", rows) if rows else None


def outcomes(scores: pd.DataFrame) -> Table | None:
    rows = [
        labels | {title: str(chosen[name].sum()) for name, title in OUTCOMES.items()}
        for labels, chosen in _rows(where(scores, site="all"))
    ]
    caption = (
        "Test episodes. One that times out, overflows the context or raises an error scores 0. "
        "A lost episode met an infrastructure error, and is left out of the means."
    )
    return Table(caption, rows) if rows else None


def learning_curves(training: pd.DataFrame, beside_the_paper: bool) -> Figure | None:
    """On the test at the paper's scale, as in its Figure 9. At smaller ones, the members' success in training."""
    if training.empty and not beside_the_paper:
        return None
    figure, [axes] = panels(1, "WebArena-Lite" if beside_the_paper else "MiniWoB++")
    if beside_the_paper:
        theirs = where(read(PUBLISHED / "webarena.csv"), table="figure9")
        axes.plot(theirs["setting"].str.removeprefix("generation=").astype(int), theirs["value"], "k--", label="paper")
    name = "success" if beside_the_paper else "train_success"
    for (task, model, seed), run in [] if training.empty else training.groupby(["task", "model", "seed"]):
        run = run.dropna(subset=name).sort_values("generation")
        axes.plot(run["generation"], 100 * run[name], "o-", label=f"{task}, {model}, seed {seed}")
    axes.set(xlabel="Generation", ylabel="Test success (%)" if beside_the_paper else "Members' success (%)")
    axes.locator_params(axis="x", integer=True)
    return with_legend(figure)
