"""The page's charts, drawn by matplotlib as SVG."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from dlcore.extras import require
from dlcore.report.markup import Html, embedded
from dlcore.text import printable

BLUE, ORANGE, GREY = "#2563c9", "#d9660b", "#8a93a0"
_STYLE = {
    "text.parse_math": False,  # A name may have dollar signs.
    "svg.fonttype": "none",  # The browser sets the text, and has the fonts for any script.
    "svg.hashsalt": "dlcore",  # The same run gives the same page.
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "grid.color": "#e8ebef",
    "legend.frameon": False,
}
_LONGEST_LABEL, _MAX_POINTS = 36, 1500


def matplotlib(module: str) -> Any:
    return require(f"matplotlib.{module}", "report", "The report")


class _Chart:
    def __init__(self, title: str, size: tuple[float, float]) -> None:
        self.title = title
        self.figure = matplotlib("figure").Figure(size, layout="constrained")
        self.axes = self.figure.subplots()
        self.axes.set_title(_label(title))

    def html(self) -> Html:
        file = io.BytesIO()
        self.figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        return embedded(file.getvalue(), "image/svg+xml", self.title, kind="chart")


@contextmanager
def _chart(title: str, size: tuple[float, float] = (4.6, 3.0)) -> Iterator[_Chart]:
    with matplotlib("style").context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield _Chart(title, size)


def _label(name: str) -> str:
    text = printable(name)
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def _plain_log_labels(axis: Any) -> None:
    """Labels a log axis with plain numbers. The default labels need mathtext, which is off."""
    ticker = matplotlib("ticker")
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def curves(title: str, lines: Mapping[str, Sequence[float]], final: tuple[str, float] | None) -> Html:
    """Plots a learning curve for each split, and a dot for a split that was scored only at the end."""
    with _chart(title) as chart:
        axes, epochs = chart.axes, np.arange(max(map(len, lines.values()))) + 1
        for (name, values), colour in zip(lines.items(), (BLUE, ORANGE), strict=False):
            axes.plot(
                epochs, values, color=colour, label=name, marker="o" if len(epochs) <= 20 else "", ms=3.5
            )
        if final is not None:
            axes.plot(epochs[-1], final[1], "D", color=ORANGE, label=f"{final[0]}, at the end")
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(matplotlib("ticker").MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend()
        return chart.html()


def heat_map(shares: np.ndarray) -> Html:
    with _chart("Share of each actual class", (6.0, 5.2)) as chart:
        image = chart.axes.imshow(shares, cmap="Blues", interpolation="none", vmin=0, vmax=1)
        chart.axes.set(xlabel="predicted class, by number", ylabel="actual class, by number")
        chart.axes.grid(False)
        chart.figure.colorbar(image, shrink=0.8)
        return chart.html()


def histogram(title: str, values: np.ndarray, what: str, counted: str) -> Html:
    with _chart(title) as chart:
        chart.axes.hist(values, bins=int(np.clip(np.sqrt(len(values)), 8, 50)), color=BLUE, rwidth=0.9)
        chart.axes.set(xlabel=what, ylabel=counted)
        return chart.html()


def scatter(title: str, actual: np.ndarray, predicted: np.ndarray) -> Html:
    with _chart(title) as chart:
        step = -(-len(actual) // _MAX_POINTS)
        ends = [min(actual.min(), predicted.min()), max(actual.max(), predicted.max())]
        chart.axes.plot(ends, ends, color=GREY, lw=1)
        chart.axes.plot(actual[::step], predicted[::step], "o", color=BLUE, ms=3.5, mew=0, alpha=0.55)
        chart.axes.set(xlabel="actual", ylabel="predicted")
        return chart.html()


def bars(title: str, names: Sequence[str], values: Sequence[float]) -> Html:
    with _chart(title, (6.0, 0.7 + 0.22 * len(names))) as chart:
        chart.axes.barh(range(len(names)), values, color=BLUE, height=0.7)
        chart.axes.set_yticks(range(len(names)), map(_label, names))
        chart.axes.invert_yaxis()
        chart.axes.grid(False, axis="y")
        return chart.html()


def flow(names: Sequence[str], lines: Mapping[str, Sequence[float | None]]) -> Html:
    """Plots norms on a logarithmic scale, for each layer from the input to the output."""
    with _chart("Norms, layer by layer", (9.6, 3.4)) as chart:
        axes = chart.axes
        for (name, values), colour in zip(lines.items(), (BLUE, ORANGE), strict=False):
            axes.plot([value or np.nan for value in values], "o-", color=colour, label=name, ms=4)
        shown = [value for values in lines.values() for value in values if value and np.isfinite(value)] or [
            1
        ]
        axes.set_ylim(10 ** np.floor(np.log10(min(shown)) - 0.1), 10 ** np.ceil(np.log10(max(shown)) + 0.1))
        axes.set_yscale("log")
        _plain_log_labels(axes.yaxis)
        places = range(0, len(names), -(-len(names) // 45))
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if len(names) > 6 else {}
        axes.set_xticks(places, [_label(names[place]) for place in places], **slant)
        axes.legend()
        return chart.html()
