"""Countdown and conciseness: the tables, and the plot of reward against KL."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from analysis.data import INTERVALS, PUBLISHED, UNPUBLISHED, by_run, column, estimate, read, single, where
from analysis.report import Table, panels, with_legend

NAMES = {"es": "ES", "grpo": "GRPO"}
COLOURS = {"es": "C0", "grpo": "C3"}
RUN = ["model", "method", "setting", "seed"]
CHARACTERS = 2000  # the paper reports conciseness as 1 + reward / 2000

# A column's heading, and its name in the CSV, unit and digits.
COST = {"Episodes": ("episodes", 1, 0), "TFLOPs": ("flops", 1e12, 1)}
ACCURACY = {"Accuracy (%)": ("success", 0.01, 1), "Reward": ("reward", 1, 3)}
CONCISENESS = {
    "Reward": ("sampled_reward", 1, 1),
    "KL, k3": ("kl", 1, 2),
    "KL, exact": ("kl_exact", 1, 2),
    "Holds the answer (%)": ("sampled_success", 0.01, 0),
    "Empty (%)": ("sampled_empty", 0.01, 0),
    "Greedy reward": ("reward", 1, 1),
}


def load(results: Path, scale: str, name: str) -> pd.DataFrame:
    runs = read(results / "es_at_scale" / scale / f"{name}.csv")
    if runs.empty:
        return runs
    runs = runs.assign(model=runs["model"].str.rpartition("/")[2], setting=runs["setting"].astype("string").fillna(""))
    return runs.assign(episodes=runs.groupby(RUN)["episodes"].transform("sum"))


def _variants(runs: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Each model before training, and after it with each method and setting: a row for each seed."""
    for model, own in runs.groupby("model", sort=False):
        yield str(model), "Base", where(own, generation=0).drop_duplicates("seed").assign(episodes=0, flops=0)
        for (method, setting), last in by_run(own, RUN).groupby(["method", "setting"]):
            yield str(model), f"{NAMES[str(method)]} {setting}".strip(), last


def summary(runs: pd.DataFrame, columns: dict[str, tuple[str, float, int]], caption: str) -> Table | None:
    """Our runs alone, seed by seed: there are too few for an interval."""
    if runs.empty:
        return None
    rows = [
        {"Model": model, "Method": method, "Seed": str(run["seed"])}
        | {head: f"{run[name] / unit:.{digits}f}" for head, (name, unit, digits) in (columns | COST).items()}
        for model, method, seeds in _variants(runs)
        for run in seeds.sort_values("seed").to_dict("records")
    ]
    return Table(f"{caption} Episodes and estimated FLOPs are those of training.", rows)


def table_1(runs: pd.DataFrame) -> Table:
    theirs, last, rows = where(read(PUBLISHED / "es_at_scale.csv"), table="table1"), by_run(runs, RUN), []
    for model in dict.fromkeys([*theirs["model"], *column(runs, "model")]):
        ours = {
            "Base": ("base", where(runs, model=model, generation=0).drop_duplicates("seed")),
            "GRPO": ("grpo_v", where(last, model=model, method="grpo")),
            "ES": ("es", where(last, model=model, method="es")),
        }
        row = {"Model": model}
        for name, (method, seeds) in ours.items():
            row[f"{name}, paper"] = single(
                column(where(theirs, model=model, method=method), "value"), 1, 1, UNPUBLISHED
            )
            row[f"{name}, ours"] = estimate(column(seeds, "success"), 0.01)
        rows.append(row)
    return Table(f"Countdown accuracy (%), beside Table 1 of ES at Scale. GRPO is its GRPO-v. {INTERVALS}", rows)


def table_2(runs: pd.DataFrame) -> Table:
    theirs = where(read(PUBLISHED / "es_at_scale.csv"), table="table2")
    last, rows = by_run(runs, RUN), []
    for model, method, setting in sorted({tuple(key) for t in (theirs, last) if len(t) for key in t[RUN[:3]].values}):
        paper, ours = (where(table, model=model, method=method, setting=setting) for table in (theirs, last))
        stated = {row["metric"]: f"{row['value']:.3f} ± {row['std']:.3f}" for row in paper.to_dict("records")}
        rewards = [1 + reward / CHARACTERS for reward in column(ours, "sampled_reward")]
        rows.append(
            {
                "Model": model,
                "Method": f"{NAMES[method]} {setting}",
                "Reward, paper": stated.get("conciseness_reward", UNPUBLISHED),
                "Reward, ours": estimate(rewards, digits=3),
                "KL, paper": stated.get("kl", UNPUBLISHED),
                "KL, ours": estimate(column(ours, "kl"), digits=3),
            }
        )
    caption = (
        f"Conciseness, as 1 + reward / {CHARACTERS}, and KL from the base model, beside Table 2 of ES at Scale. The "
        "paper gives the standard deviation of 4 runs, less those that hacked the reward at rl.kl=0 and 0.01."
    )
    return Table(f"{caption} {INTERVALS}", rows)


def front(points: pd.DataFrame, kl: str) -> pd.DataFrame:
    """The points that no other beats in both reward and KL, by rising KL."""
    ordered = points.sort_values([kl, "sampled_reward"], ascending=[True, False])
    return ordered[~(ordered["sampled_reward"] <= ordered["sampled_reward"].cummax().shift())]


def pareto(runs: pd.DataFrame) -> Figure | None:
    if runs.empty:
        return None
    points = where(runs, model=runs["model"].iloc[0]).dropna(subset="kl")
    figure, row = panels(2, f"Conciseness of {points['model'].iloc[0]}: every checkpoint, and the Pareto fronts")
    for axes, (kl, name) in zip(row, (("kl", "k3 estimate"), ("kl_exact", "exact")), strict=True):
        for method, own in points.groupby("method"):
            colour, best = COLOURS[str(method)], front(own, kl)
            axes.scatter(own[kl], own["sampled_reward"], color=colour, s=16, alpha=0.6)
            axes.step(best[kl], best["sampled_reward"], where="post", color=colour, label=NAMES[str(method)])
        axes.set_xlabel(f"KL, nats a token ({name})")
    row[0].set_ylabel("reward, in characters")
    return with_legend(figure)
