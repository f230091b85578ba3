"""`edgesod report`: bundles side by side, by accuracy and latency. docs/report.md is its manual."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from edgesod.bundle import CPU_GRAPH, Bundle
from edgesod.data.datasets import identify, open_dataset
from edgesod.errors import InputError, require_between
from edgesod.evaluate.drift import measure_drift
from edgesod.files import PathLike
from edgesod.progress import log
from edgesod.report.comparison_files import claim_files, write_files
from edgesod.report.entries import Entry, gather
from edgesod.report.fronts import make_fronts, make_rows
from edgesod.report.worst import Worst
from edgesod.runtime.predictor import Predictor, load
from edgesod.steps.options import Options


def _several(paths: PathLike | Iterable[PathLike]) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def _float_network(twins: Sequence[Bundle], weights: Sequence[PathLike]) -> Predictor | None:
    """For bundles of the same weights: their FP32 one, or else the network in PyTorch."""
    for bundle in twins:
        if bundle.manifest["precision"] == "fp32":
            return load(bundle, backend="cpu")
    for source in (*weights, None):
        try:
            from edgesod.steps.subject import Subject

            return Subject.behind(twins[0], source).reference
        except (ImportError, InputError):
            continue
    return None


def _score_now(entries: Sequence[Entry], data: PathLike, weights: Sequence[PathLike]) -> dict[str, Any]:
    """Measure each CPU graph's drift on `data`. Returns the worst images by label; None without a float network."""
    dataset = open_dataset(data).tiled(Options.calibration_images)
    samples, name = dataset.split(), dataset.name + " test split" * bool(dataset.test)
    families: dict[object, dict[str, Entry]] = {}
    for entry in entries:
        if entry.bundle.manifest["trained"] and CPU_GRAPH in entry.bundle.manifest["files"]:
            key = entry.bundle.manifest["weights"]["digest"], entry.bundle.preprocessing
            families.setdefault(key, {})[entry.label] = entry
    panels: dict[str, Any] = {}
    for family in families.values():
        if (reference := _float_network([entry.bundle for entry in family.values()], weights)) is None:
            panels |= dict.fromkeys(family)
            continue
        log.info(f"Scoring {', '.join(family)} on {len(samples)} images ({name}).")
        candidates = {label: load(entry.bundle, backend="cpu") for label, entry in family.items()}
        for label, drift in measure_drift(reference, candidates, samples, worst := Worst()).items():
            panels[label] = worst.panels(label)
            if drift["accuracy"]:
                facts = {"data": name, "data_id": identify(samples), "simulated": False, "origin": "measured here"}
                family[label].drift["cpu"] = drift | facts
    return panels


def write_report(
    sources: PathLike | Iterable[PathLike],
    out: PathLike,
    max_latency: float | None = None,
    data: PathLike | None = None,
    weights: PathLike | Iterable[PathLike] = (),
) -> dict[str, Any]:
    """Write the page `out`, with a CSV and a JSON file beside it. `sources` are bundles, and bench.json files."""
    require_between("--max-latency", 1 if max_latency is None else max_latency, 0.001, 1e7)
    if missing := [path for path in _several(weights) if not Path(path).is_file()]:
        raise InputError(f"There is no checkpoint at {missing[0]}.")
    paths, entries = claim_files(Path(out)), gather(_several(sources))
    worst = {} if data is None else _score_now(entries, data, _several(weights))
    rows = make_rows(entries)
    gaps = {
        "has no timing, so it is on no front. Run `edgesod bench` on it.": [
            r["label"] for r in rows if not r["device"]
        ],
        "has no labelled result, so it is on no front. Pass --data.": [r["label"] for r in rows if not r["data_id"]],
        "was not scored, for lack of its float network. Add its FP32 bundle, or --weights.": [
            label for label, panels in worst.items() if panels is None
        ],
    }
    figures = {
        "max_latency": max_latency,
        "fronts": make_fronts(rows, max_latency),
        "rows": rows,
        "sensitivity": {entry.label: entry.sensitivity for entry in entries if entry.sensitivity},
        "notes": [f"{label} {gap}" for gap, labels in gaps.items() for label in dict.fromkeys(labels)],
    }
    write_files(paths, figures, entries, {label: panels for label, panels in worst.items() if panels})
    return figures | {"files": {kind: str(path) for kind, path in paths.items()}}
