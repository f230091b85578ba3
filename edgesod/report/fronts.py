"""A report's figures: a row per bundle and machine, and a Pareto front per machine and data set."""

from collections.abc import Sequence
from typing import Any

from edgesod.bundle import CPU_GRAPH, NATIVE_GRAPH
from edgesod.evaluate.metrics import LABELS
from edgesod.report.entries import Entry

Row = dict[str, Any]


def _row(entry: Entry, machine: str | None) -> Row:
    manifest, timed = entry.bundle.manifest, entry.measurements[machine] if machine else None
    target = timed.target if timed else next(iter(manifest["targets"]))
    drift = entry.drift.get(target, {})
    accuracy = drift.get("accuracy") or {}
    low, high = accuracy.get("interval", (None, None))
    return {
        "label": entry.label,
        "bundle": str(entry.bundle.path),
        **{key: manifest[key] for key in ("model", "size", "precision", "batch", "verdict")},
        "input": "{}x{}".format(*entry.bundle.preprocessing.size),
        "target": target,
        "device": machine,
        **{key: drift[key] if accuracy else None for key in ("data", "data_id", "images")},
        "accuracy_from": f"{'simulated, ' * drift['simulated']}{drift['origin']}" if accuracy else None,
        **{key: accuracy.get("exported", {}).get(key) for key in LABELS},
        "drop": accuracy.get("drop"),
        "drop_low": low,
        "drop_high": high,
        **{key: getattr(timed, key, None) for key in ("p50_ms", "p99_ms", "joules_per_image")},
        "latency_from": timed and timed.source,
        "size_mb": entry.bundle.require(CPU_GRAPH if target == "cpu" else NATIVE_GRAPH)["bytes"] / 1e6,
        "on_front": False,
    }


def make_rows(entries: Sequence[Entry]) -> list[Row]:
    timed = [_row(entry, machine) for entry in entries for machine in entry.measurements]
    return timed + [_row(entry, None) for entry in entries if not entry.measurements]


def _choose(rows: list[Row], max_latency: float | None) -> dict[str, Any]:
    if max_latency is None:
        return {"fly": None, "advice": None}
    if not (within := [row for row in rows if row["on_front"] and row["p50_ms"] <= max_latency]):
        advice = "No bundle is within {0:g} ms. The fastest is {label}, at {p50_ms:.1f} ms."
        return {"fly": None, "advice": advice.format(max_latency, **rows[0])}
    advice = "Within {0:g} ms, fly {bundle} ({label}): S {s_measure:.4f}, median {p50_ms:.1f} ms, p99 {p99_ms:.1f} ms."
    return {"fly": within[-1]["bundle"], "advice": advice.format(max_latency, **within[-1])}


def make_fronts(rows: Sequence[Row], max_latency: float | None) -> list[dict[str, Any]]:
    """Marks each row that no other beats in both accuracy and median latency. A front's rows run from the fastest."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        if row["device"] and row["data_id"]:
            groups.setdefault((row["device"], row["data_id"]), []).append(row)
    fronts = []
    for (device, _), members in groups.items():
        members.sort(key=lambda row: (row["p50_ms"], -row["s_measure"]))
        for index, row in enumerate(members):
            row["on_front"] = all(row["s_measure"] > faster["s_measure"] for faster in members[:index])
        data = "{data}, {images} images".format(**members[0])
        fronts.append({"device": device, "data": data, "rows": members, **_choose(members, max_latency)})
    return fronts
