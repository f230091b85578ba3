"""A report's plots, as SVG."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from edgesod.report.fronts import Row

#: Okabe and Ito's, which stay apart under colour blindness.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#555555")
MARKERS = {"int8": "o", "fp16": "s", "fp32": "^"}
DASHES = {"int8": "-", "fp16": "--", "fp32": ":"}
# Text stays text: the browser draws any script, and a $ in a name is no formula.
STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "edgesod", "text.parse_math": False, "font.size": 10}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.color": "#e8e8e8"}
STYLE |= {"axes.axisbelow": True, "legend.frameon": False}


@contextmanager
def _figure(out: io.BytesIO, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context(STYLE):
        yield (figure := Figure((8.5, height), layout="constrained"))
        figure.savefig(out, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


def _network(row: Row) -> str:
    return row["label"].replace(f" {row['precision'].upper()}", "", 1)


def _colours(rows: Sequence[Row]) -> dict[str, str]:
    return {network: COLOURS[i % len(COLOURS)] for i, network in enumerate(sorted(set(map(_network, rows))))}


def _legend(figure: Figure, rows: Sequence[Row], style: str, forms: Mapping[str, str]) -> None:
    """A colour per network, and a form per precision."""
    used = {row["precision"] for row in rows}
    entries: dict[str, dict[str, Any]] = {label: {"color": colour, "lw": 6} for label, colour in _colours(rows).items()}
    entries |= {key.upper(): {"color": "#555", "ls": "", style: form} for key, form in forms.items() if key in used}
    figure.legend([Line2D([], [], **one) for one in entries.values()], list(entries), loc="outside right upper")


def _latency_axis(axes: Axes, times: Sequence[float]) -> None:
    if max(times) < 8 * min(times):
        axes.set_xlim(0, 1.1 * max(times))
        return
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def accuracy_against_latency(rows: Sequence[Row], max_latency: float | None) -> bytes:
    with _figure(out := io.BytesIO(), 4.2) as figure:
        axes, colours = figure.subplots(), _colours(rows)
        front = [(row["p50_ms"], row["s_measure"]) for row in rows if row["on_front"]]
        axes.step(*zip(*front, (rows[-1]["p50_ms"], front[-1][1]), strict=True), where="post", color="#999", lw=1)
        for row in rows:
            colour, marker = colours[_network(row)], MARKERS[row["precision"]]
            fill = colour if row["on_front"] else "white"
            axes.plot(row["p50_ms"], row["s_measure"], marker, color=colour, mfc=fill, ms=8, mew=1.5)
        if max_latency is not None:
            axes.axvline(max_latency, color="#d33", ls="--", lw=1)
        _latency_axis(axes, [*(row["p50_ms"] for row in rows), *filter(None, [max_latency])])
        scores = [row["s_measure"] for row in rows]
        margin = max(0.002, 0.1 * (max(scores) - min(scores)))
        axes.set(xlabel="Median latency, ms", ylabel="S-measure", ylim=(min(scores) - margin, max(scores) + margin))
        axes.yaxis.set_major_formatter(FormatStrFormatter("%.3f"))
        _legend(figure, rows, "marker", MARKERS)
    return out.getvalue()


def curves(lines: Sequence[tuple[Row, Mapping[str, Sequence[float]]]]) -> bytes:
    """Precision against recall, and F against the threshold. Threshold 0 takes every pixel, and is left out."""
    rows = [row for row, _ in lines]
    with _figure(out := io.BytesIO(), 3.6) as figure:
        left, right = figure.subplots(1, 2)
        for row, values in lines:
            style = {"color": _colours(rows)[_network(row)], "ls": DASHES[row["precision"]], "lw": 1.2}
            left.plot(values["recall"][1:], values["precision"][1:], **style)
            right.plot(np.arange(1, 256) / 255, values["f"][1:], **style)
        left.set(xlabel="Recall", ylabel="Precision")
        right.set(xlabel="Threshold", ylabel="F-measure")
        _legend(figure, rows, "ls", DASHES)
    return out.getvalue()
