"""Writes tables as Markdown and LaTeX, and figures as PNG and PDF. In a notebook it shows them too."""

import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from IPython.display import Image, Markdown, display
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis import RESULTS
from analysis.data import meaningful_interval

BANDS = "means with 95% intervals, or else a cross for each run"
LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line break, LaTeX would read it as the start of an option
    "±": r"$\pm$",
}


def results() -> Path:
    """`python -m analysis results=DIR` reaches the notebooks through this variable."""
    return Path(os.environ.get("ESOPT_RESULTS", RESULTS))


def _warning() -> str:
    return "A rehearsal on random models: these are not results. " if "ESOPT_REHEARSAL" in os.environ else ""


def show(output: Markdown | Image | None) -> None:
    if output:
        display(output)


@dataclass(frozen=True)
class Table:
    caption: str
    rows: list[dict[str, str]]

    def _lines(self) -> list[list[str]]:
        lines = [list(self.rows[0]), *(list(row.values()) for row in self.rows)]
        return [[" ".join(cell.split()) for cell in line] for line in lines]

    def markdown(self) -> str:
        head, *body = ([re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", cell) for cell in line] for line in self._lines())
        return f"{self.caption}\n\n" + "".join(
            f"| {' | '.join(line)} |\n" for line in (head, ["---"] * len(head), *body)
        )

    def latex(self) -> str:
        """For the booktabs package."""
        escape = str.maketrans(LATEX)
        head, *body = (" & ".join(cell.translate(escape) for cell in line) + r" \\" for line in self._lines())
        tabular = [rf"\begin{{tabular}}{{l{'r' * (len(self.rows[0]) - 1)}}}", r"\toprule", head, r"\midrule", *body]
        opening = [r"\begin{table}", r"\centering", rf"\caption{{{self.caption.translate(escape)}}}"]
        return "\n".join([*opening, *tabular, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


@dataclass(frozen=True)
class Report:
    """Of one experiment. A table or figure that is None had no data, and is passed over."""

    folder: Path

    def table(self, name: str, table: Table | None) -> Markdown | None:
        if table is None:
            return None
        table = replace(table, caption=_warning() + table.caption)
        self._path("tables", f"{name}.md").write_text(table.markdown(), encoding="utf-8")
        self._path("tables", f"{name}.tex").write_text(table.latex(), encoding="utf-8")
        return Markdown(table.markdown())

    def figure(self, name: str, figure: Figure | None) -> Image | None:
        if figure is None:
            return None
        figure.text(0.5, 0.5, _warning(), ha="center", color="red")
        figure.savefig(self._path("figures", f"{name}.pdf"), metadata={"CreationDate": None})  # same data, same file
        figure.savefig(picture := self._path("figures", f"{name}.png"), dpi=130)
        return Image(picture.read_bytes())

    def _path(self, kind: str, name: str) -> Path:
        (self.folder / kind).mkdir(parents=True, exist_ok=True)
        return self.folder / kind / name


def panels(count: int, title: str, sharey: bool = True) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(max(3.2 * count + 1, 7), 4.4), layout="constrained")
    figure.suptitle(title)
    row = list(figure.subplots(ncols=count, squeeze=False, sharey=sharey)[0])
    for axes in row:
        axes.grid(alpha=0.25)
    return figure, row


def draw_means(
    axes: Axes, places: Iterable[Any], groups: Iterable[Iterable[float]], bounds: tuple[float, float], **style: Any
) -> None:
    """A line through each group's mean, with the interval that the tables give."""
    x, samples = list(places), [list(group) for group in groups]
    means, halves = zip(*(meaningful_interval(sample, bounds) for sample in samples), strict=True)
    style.setdefault("marker", ".")
    colour = axes.plot(x, means, **style)[0].get_color()
    axes.errorbar(x, means, halves, fmt="none", ecolor=colour, elinewidth=3, alpha=0.25)
    for place, sample, half in zip(x, samples, halves, strict=True):
        if sample[1:] and math.isnan(half):
            axes.plot([place] * len(sample), sample, "x", color=colour, markersize=3, alpha=0.4)


def plain(text: object) -> str:
    """For a label: Matplotlib would read dollar signs as mathematics."""
    return " ".join(str(text).split())[:100].replace("$", r"\$")


def with_legend(figure: Figure) -> Figure:
    entries = {
        label: line for axes in figure.axes for line, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    columns = max(int(figure.get_figwidth() * 11 // (max(map(len, entries), default=0) + 8)), 1)
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False)
    return figure
