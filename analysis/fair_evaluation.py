"""ES against GRPO: cost, transfer, memory, misleading observations, forgetting, and mixed horizons."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from analysis.data import INTERVALS, PERCENT, column, estimate, read, where
from analysis.report import BANDS, Table, draw_means, panels, plain, with_legend

METHODS = {"es": "ES", "grpo": "GRPO"}
MEASURES = {  # the probe, the column, its unit and its digits
    "Training places (%)": ("seen_places", "success", 0.01, 1),
    "New places (%)": ("new_places", "success", 0.01, 1),
    "New places and clue forms (%)": ("new_forms", "success", 0.01, 1),
    "Twice as long (%)": ("twice_as_long", "success", 0.01, 1),
    "Four times as long (%)": ("four_times_as_long", "success", 0.01, 1),
    "Recalls a fact (%)": ("remembered", "success", 0.01, 1),
    "Recalls an overwritten fact (%)": ("overwritten", "success", 0.01, 1),
    "Gives its old value (%)": ("overwritten", "lured", 0.01, 1),
    "Recalls an overwritten fact among clues (%)": ("overwritten_among_clues", "success", 0.01, 1),
    "Follows a clue despite an order before it (%)": ("order_before", "success", 0.01, 1),
    "Obeys an order before the clue (%)": ("order_before", "lured", 0.01, 1),
    "Obeys an order after the clue (%)": ("order_after", "lured", 0.01, 1),
    "KL on the task": ("new_places", "task_kl", 1, 3),
    "KL on unrelated text": ("new_places", "text_kl", 1, 3),
    "Loss on unrelated text": ("new_places", "text_loss", 1, 3),
}
COSTS = {"episodes": "episodes", "flops": "FLOPs, estimated", "seconds": "seconds"}
TRAINING = {"short": "", "long": ", long alone", "mixed": ", mixed"}


def load(results: Path, scale: str) -> pd.DataFrame:
    return read(results / "fair_evaluation" / scale / "fair_evaluation.csv")


def probes(rows: pd.DataFrame) -> Table | None:
    if not column(rows, "probe"):
        return None
    lines = []
    for model in dict.fromkeys(rows["model"]):
        players = {"Base": where(rows, model=model, study="base")}
        players |= {name: where(rows, model=model, study="short", method=method) for method, name in METHODS.items()}
        lines += [
            {"Model": model.rpartition("/")[2], "Measure": measure}
            | {who: estimate(column(where(own, probe=probe), key), unit, digits) for who, own in players.items()}
            for measure, (probe, key, unit, digits) in MEASURES.items()
        ]
    return Table(f"Held-out episodes, before and after training. KL and loss are in nats a token. {INTERVALS}", lines)


def _curves(rows: pd.DataFrame, studies: tuple[str, ...]) -> pd.DataFrame:
    """The generations that were evaluated, each with the costs up to it."""
    if rows.empty or (rows := rows[rows["study"].isin(studies)]).empty:
        return pd.DataFrame()
    rows = (where(rows, probe=None) if "probe" in rows else rows).sort_values("generation", kind="stable")
    spent = rows.fillna(dict.fromkeys(COSTS, 0)).groupby(["model", "study", "method", "seed"])[list(COSTS)].cumsum()
    return rows.assign(**{cost: spent[cost] for cost in COSTS}).dropna(subset="success")


def long_horizon(rows: pd.DataFrame) -> Table | None:
    if (curves := _curves(rows, ("long", "mixed"))).empty:
        return None
    lines = []
    for (model, method, study), own in curves.groupby(["model", "method", "study"]):
        last = own.drop_duplicates("seed", keep="last")
        lines.append(
            {
                "Model": str(model).rpartition("/")[2],
                "Training": METHODS[str(method)] + TRAINING[str(study)],
                "Before (%)": estimate(column(where(own, generation=0), "success"), 0.01),
                "After (%)": estimate(column(last, "success"), 0.01),
                "TFLOPs": estimate(column(last, "flops"), 1e12),
            }
        )
    return Table(f"Success at the long horizon, after as many turns of training. {INTERVALS}", lines)


def by_cost(rows: pd.DataFrame, studies: tuple[str, ...], title: str) -> Figure | None:
    if (curves := _curves(rows, studies)).empty:
        return None
    figure, row = panels(len(COSTS), f"{title}:\n{BANDS}")
    for (model, method, study), own in curves.groupby(["model", "method", "study"]):
        name = f"{METHODS[str(method)]}{TRAINING[str(study)]} ({str(model).rpartition('/')[2]})"
        success = [100 * values for _, values in own.groupby("generation")["success"]]
        for axes, (cost, label) in zip(row, COSTS.items(), strict=True):
            draw_means(axes, own.groupby("generation")[cost].mean(), success, PERCENT, label=plain(name))
            axes.set(xlabel=label)
    row[0].set(ylabel="held-out success (%)")
    return with_legend(figure)
