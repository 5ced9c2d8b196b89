"""The figures of any folder of runs."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from analysis.report import BANDS, draw_means, panels, plain, with_legend
from analysis.sweeps import COSTS, finished, in_order, score

MOST_LINES = 24  # in a legend


def swept_keys(runs: pd.DataFrame) -> list[str]:
    """Without any that only follow another, as es.sigma_end may follow es.sigma."""
    keys: list[str] = []
    for key in dict.fromkeys(key for swept in runs["swept"] for key in swept):
        own = _text(runs, key)
        if not any(
            len(set(zip(own, _text(runs, other), strict=True))) == len(set(own)) == len(set(_text(runs, other)))
            for other in keys
        ):
            keys.append(key)
    return keys


def learning_curves(runs: pd.DataFrame) -> Figure:
    scored = score(runs)
    figure, [axes] = panels(1, f"Held-out scores during training:\n{BANDS}")
    for setting, own in runs.dropna(subset=scored.column).groupby("setting", sort=False):
        points = dict(list(own.groupby("generation")))
        draw_means(axes, points, map(scored.values, points.values()), scored.bounds, label=plain(setting))
    axes.set(xlabel="generation", ylabel=scored.label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _with_room_for_legend(figure)


def against(runs: pd.DataFrame, key: str) -> Figure | None:
    """The score and each cost, with a line for each choice of the other keys."""
    if (last := _having(finished(runs), key)).empty:
        return None
    values, others = _values(last, key), [other for other in swept_keys(runs) if other != key]
    is_numeric = all(type(value) in (int, float) for value in values.values())
    places = {text: value if is_numeric else place for place, (text, value) in enumerate(values.items())}
    lines = [", ".join(f"{other}={swept[other]}" for other in others if other in swept) for swept in last["swept"]]
    figure, row = panels(4, f"Finished runs against {plain(key)}: {BANDS}", sharey=False)
    for axes, quantity in zip(row, (score(runs), *COSTS), strict=True):
        for label, line in last.groupby(np.array(lines), sort=False):
            points = {text: own for text in places if not (own := line[_text(line, key) == text]).empty}
            style = {"label": plain(label) or None, "linestyle": "-" if is_numeric else "", "marker": "o"}
            draw_means(axes, map(places.get, points), map(quantity.values, points.values()), quantity.bounds, **style)
        if is_numeric and min(places.values()) > 0 and max(places.values()) >= 8 * min(places.values()):
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(NullLocator())
        _label_ticks(axes, list(places.values()), list(places))
        axes.set(xlabel=plain(key), ylabel=quantity.label, ylim=(0, None) if quantity in COSTS else None)
    return _with_room_for_legend(figure)


def heat_map(runs: pd.DataFrame) -> Figure | None:
    """For a sweep of two keys."""
    if len(keys := swept_keys(runs)) != 2 or (last := _having(finished(runs), *keys)).empty:
        return None
    scored, (down, across) = score(runs), (list(_values(last, key)) for key in keys)
    means = last.groupby([_text(last, key) for key in keys])[scored.column].mean().unstack() / scored.unit
    means = means.reindex(index=down, columns=across)
    figure, [axes] = panels(1, f"{scored.label} after training: the mean of the finished runs")
    image = axes.imshow(means, origin="lower", aspect="auto")
    figure.colorbar(image, label=scored.label)
    for (y, x), mean in np.ndenumerate(means.to_numpy()):
        if not np.isnan(mean) and means.size <= 150:
            colour = "black" if np.asarray(image.norm(mean)) > 0.6 else "white"
            axes.text(x, y, f"{mean:.{scored.digits}f}", ha="center", va="center", color=colour)
    _label_ticks(axes, range(len(across)), across)
    axes.set_yticks(range(len(down)), [_short(text) for text in down])
    axes.set(ylabel=plain(keys[0]), xlabel=plain(keys[1]))
    axes.grid(False)
    return figure


def score_against_cost(runs: pd.DataFrame) -> Figure | None:
    if (last := finished(runs)).empty:
        return None
    scored = score(runs)
    figure, row = panels(len(COSTS), f"What each setting cost, and what it scored:\n{BANDS}")
    for axes, cost in zip(row, COSTS, strict=True):
        for index, (setting, own) in enumerate(last.groupby("setting", sort=False)):
            style = {"label": plain(setting), "marker": "osD^v"[index // 10 % 5], "linestyle": ""}
            draw_means(axes, [np.mean(cost.values(own))], [scored.values(own)], scored.bounds, **style)
        axes.set(xlabel=cost.label, xlim=(0, 1.1 * max(cost.values(last)) or None))
        axes.xaxis.set_major_locator(MaxNLocator(4))
    row[0].set_ylabel(scored.label)
    return _with_room_for_legend(figure)


def _text(runs: pd.DataFrame, key: str) -> "pd.Series[str]":
    return runs["swept"].map(lambda swept: str(swept.get(key)))


def _having(runs: pd.DataFrame, *keys: str) -> pd.DataFrame:
    """A run of one method lacks the keys of another."""
    return runs.loc[[swept.keys() >= set(keys) for swept in runs["swept"]]]


def _values(runs: pd.DataFrame, key: str) -> dict[str, Any]:
    return {str(value): value for value in sorted((swept[key] for swept in runs["swept"]), key=in_order)}


def _label_ticks(axes: Axes, places: Any, texts: list[str]) -> None:
    crowded = sum(len(_short(text)) + 2 for text in texts) > 30
    axes.set_xticks(places, map(_short, texts), rotation=45 * crowded, ha="right" if crowded else "center")


def _short(text: str) -> str:
    """The end of a long path says most."""
    return plain(text if len(text) <= 28 else f"…{text[-27:]}")


def _with_room_for_legend(figure: Figure) -> Figure:
    lines = len(figure.axes[0].get_legend_handles_labels()[1])
    if not 0 < lines <= MOST_LINES:
        return figure
    figure.set_figheight(4.2 + 0.22 * lines * 4 / figure.get_figwidth())
    return with_legend(figure)
