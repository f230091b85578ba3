"""The three files of `edgesod report`. They replace only an earlier report."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from edgesod.errors import InputError
from edgesod.files import format_header, write_json, write_whole
from edgesod.report import plots
from edgesod.report.entries import Entry
from edgesod.report.fronts import Row
from edgesod.report.pages import render

#: What each file holds near its start.
SIGNS = {"html": b'content="edgesod report"', "csv": b"label,bundle,model,size,precision", "json": b'"edgesod-report"'}


def claim_files(out: Path) -> dict[str, Path]:
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out names the page, so it ends in .html, as in {out / 'report.html'}.")
    paths = {kind: out if kind == "html" else out.with_suffix(f".{kind}") for kind in SIGNS}
    for kind, path in paths.items():
        if path.exists():
            with path.open("rb") as file:
                if SIGNS[kind] not in file.read(1024):
                    raise InputError(f"The report would replace {path}, which is no report. Choose another --out.")
    return paths


def _cell(value: object) -> object:
    """A spreadsheet takes text that starts with one of these for a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def _csv(rows: Sequence[Row]) -> bytes:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(rows[0])
    writer.writerows(map(_cell, row.values()) for row in rows)
    return text.getvalue().encode(errors="replace")


def _curves(entries: Sequence[Entry], rows: Sequence[Row]) -> dict[str, bytes]:
    """A plot per data set and target."""
    by_label, groups = {entry.label: entry for entry in entries}, dict[tuple[str, str], dict[str, Any]]()
    for row in rows:
        if row["data_id"] and (own := by_label[row["label"]].drift[row["target"]]["curves"]):
            groups.setdefault((row["data_id"], row["target"]), {})[row["label"]] = row, own
    plotted = {}
    for number, lines in enumerate(groups.values(), 1):
        row = next(iter(lines.values()))[0]
        caption = f"{row['data']}, {'CPU graphs' if row['target'] == 'cpu' else 'simulated Jetson graphs'}"
        plotted[f"{caption} ({number})" if caption in plotted else caption] = plots.curves(list(lines.values()))
    return plotted


def write_files(
    paths: Mapping[str, Path], figures: dict[str, Any], entries: Sequence[Entry], worst: Mapping[str, Any]
) -> None:
    page = render(
        "comparison.html",
        title="Accuracy against latency",
        **figures,
        plots=[plots.accuracy_against_latency(front["rows"], figures["max_latency"]) for front in figures["fronts"]],
        curves=_curves(entries, figures["rows"]),
        worst=worst,
        credits=sorted({(entry.bundle.manifest["weights"] or {}).get("credit", "") for entry in entries}),
    )
    write_whole(paths["csv"], _csv(figures["rows"]))
    write_json(paths["json"], format_header("report", 1) | figures)
    write_whole(paths["html"], page)
