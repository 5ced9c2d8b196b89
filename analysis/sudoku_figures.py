"""The Sudoku figures."""

from typing import Any

import pandas as pd
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from analysis.data import PERCENT, by_run, column, published, where
from analysis.report import BANDS, draw_means, panels, with_legend
from analysis.sudoku_tables import NAMES, RUN, starts, trained, variants

COLOURS = dict(zip(NAMES, ("0.2", "0.6", "C4", "C1", "C3", "C0", "C2", "C9"), strict=True))
AXES = {"generation": ("generation", 1), "flops": ("TFLOPs, estimated", 1e12), "seconds": ("seconds of training", 1)}


def _style(method: str, noise: str | None) -> dict[str, Any]:
    return {"color": COLOURS[method], "linestyle": "--" if noise == "independent" else "-", "marker": "."}


def success_by_horizon(runs: pd.DataFrame) -> Figure | None:
    if runs.empty:
        return None
    last = by_run(where(runs, model=runs["model"].iloc[0]), RUN)
    figure, [axes] = panels(1, f"Held-out success of {last['model'].iloc[0]}:\n{BANDS}")
    for index, (name, variant) in enumerate(variants(last)):
        groups = where(last, **variant).groupby("horizon")["success"]
        places = groups.mean().index + (index - 5) * 0.025  # apart, so that the bars do not hide each other
        draw_means(axes, places, (100 * values for _, values in groups), PERCENT, label=name, **_style(**variant))
    axes.set(xlabel="horizon (blank cells)", ylabel="success (%)", ylim=(0, 100), xticks=sorted(set(last["horizon"])))
    figure.set_figheight(6)
    return with_legend(figure)


def learning_curves(runs: pd.DataFrame, against: str) -> Figure | None:
    """Against a key of `AXES`."""
    if (runs := trained(runs)).empty:
        return None
    runs, (label, unit) = runs.sort_values("generation"), AXES[against]
    spent = runs[against].fillna(0).groupby([runs[key] for key in RUN], dropna=False).cumsum()
    runs = runs.assign(x=(runs[against] if against == "generation" else spent) / unit).dropna(subset="success")
    figure, row = panels(len(list(starts(runs))), f"Held-out success during training:\n{BANDS}")
    for axes, (title, start) in zip(row, starts(runs), strict=True):
        for name, variant in variants(where(runs, **start)):
            curve = where(runs, **start, **variant).groupby("generation")
            success = (100 * values for _, values in curve["success"])
            draw_means(axes, curve["x"].mean(), success, PERCENT, label=name, **_style(**variant))
        axes.set(title=title, xlabel=label, ylim=(0, 100))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=against == "generation"))
    row[0].set_ylabel("success (%)")
    return with_legend(figure)


def published_curves() -> Figure:
    curves = where(published("sudoku"), table="log_curve")
    figure, row = panels(3, "The authors' logged runs of Qwen3.5-4B (not ours)")
    for axes, (_, start) in zip(row, starts(curves), strict=True):
        for method in dict.fromkeys(column(where(curves, **start), "method")):
            curve = where(curves, **start, method=method)
            axes.plot(curve["step"], curve["value"], label=NAMES[method], **_style(method, None))
        axes.set(title=f"H={start['horizon']:.0f}", xlabel="generation", ylim=(0, 100))
    row[0].set_ylabel("success (%)")
    return with_legend(figure)


def landscapes(points: pd.DataFrame) -> Figure | None:
    if points.empty:
        return None
    figure, row = panels(points["horizon"].nunique(), "Reward on a random plane through the starting model, unsmoothed")
    for axes, (horizon, plane) in zip(row, points.groupby("horizon"), strict=True):
        grid = plane.pivot(index="y", columns="x", values="reward")
        centre = grid.to_numpy()[len(grid) // 2, len(grid) // 2]
        mesh = axes.pcolormesh(grid.columns, grid.index, grid, cmap="RdBu", norm=CenteredNorm(centre))
        figure.colorbar(mesh, location="bottom", label="reward (white: as at the centre)")
        axes.set(title=f"H={horizon}: {centre:.2f} at the centre", xlabel="x", aspect="equal")
        axes.grid(False)
    row[0].set_ylabel("y")
    return figure


def variance(rows: pd.DataFrame) -> Figure | None:
    if rows.empty:
        return None
    figure, (total, relative) = panels(2, "Variance of a one-episode gradient estimate", False)
    for estimator, name, colour in (("es", "ES", "C0"), ("policy_gradient", "Policy gradient", "C3")):
        own = where(rows, estimator=estimator).query("reward_variance > 0").sort_values("horizon")
        if not own.empty:
            style: dict[str, Any] = {"color": colour, "marker": ".", "label": name}
            total.errorbar(own["horizon"], own["variance"], 2 * own["standard_error"], **style)
            ratio = own["variance"] / own["reward_variance"]
            relative.plot(own["horizon"], ratio / ratio.iloc[0], **style)
            total.set_yscale("log")
    total.set(xlabel="horizon", ylabel="trace of the covariance, ± 2 standard errors")
    relative.set(xlabel="horizon", ylabel="over the reward's variance (shortest = 1)", ylim=(0, None))
    return with_legend(figure)
