"""Each command's result as text for a terminal."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

Result = dict[str, Any]


def _table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)


def models(result: list[Result]) -> str:
    rows = [("name", "size", "parameters", "GMAC", "input", "shipped weights")]
    for model in result:
        scores = model["accuracy"]
        shipped = "S {s_measure:.4f}, MAE {mae:.4f} ({data}, recorded)".format(**scores) if scores else "none"
        cost = f"{model['parameters'] / 1e6:.2f} M", f"{model['macs'] / 1e9:.2f}"
        rows.append((model["name"], model["size"], *cost, model["input_size"], shipped))
    options = [
        f"{model['name']} ({model['size']}): --option {key}={'|'.join(values)}"
        for model in result
        for key, values in model["options"].items()
    ]
    return "\n".join([_table(rows), "", *options])


def training(result: Result) -> str:
    return "{model}: kept epoch {epoch}, with validation S {s_measure:.4f}.\nWeights: {checkpoint}".format(**result)


def export(manifest: Result) -> str:
    from edgesod.bundle import REPORT, title
    from edgesod.report import findings

    lines = [title(manifest)]
    for target, result in manifest["targets"].items():
        lines.append(f"\n{target}")
        for source in ("recorded", "measured"):
            if not (drift := result.get(source)):
                continue
            lines.append(f"  {findings.origin(drift, source == 'recorded')}")
            if accuracy := drift["accuracy"]:
                changes = [
                    f"{label} {accuracy['float'][key]:.4f} -> {accuracy['exported'][key]:.4f}"
                    for key, label in (("s_measure", "S"), ("max_f", "max F"), ("mae", "MAE"))
                ]
                lines += [f"    {', '.join(changes)}", f"    drop in S {findings.drop(drift)}"]
            lines.append(f"    agreement {findings.agreement(drift)}")
        if "int8_layers" in result:
            kept = result["float_layers"]
            named = f": {', '.join(kept[:4])}{', ...' if len(kept) > 4 else ''}" if kept else ""
            share = f"{result['int8_layers']} layers in INT8 ({result['int8_mac_share']:.1%} of MACs)"
            lines.append(f"  {share}, {len(kept)} kept in float for accuracy{named}")
            lines += [f"  {len(slower)} kept in float for speed"] if (slower := result["slower_layers"]) else []
        times = [f"{key.upper()} {time['p50_ms']:.1f} ms" for key, time in result.get("latency", {}).items()]
        lines.append(f"  latency: {', '.join(times) or 'not measured'}")
        lines += [f"  runs here on {result['route']}"] if "route" in result else []
    lines += filter(None, ["\n" + findings.explain(manifest), findings.advice(manifest)])
    if manifest["bundle"]:
        lines += [f"Bundle: {manifest['bundle']}", f"Report: {Path(manifest['bundle'], REPORT)}"]
    return "\n".join(lines)


def dry_run(result: Result) -> str:
    from edgesod.report.findings import savings

    rows: list[Sequence[str]] = [("module", "operator", "input", "CPU", "Jetson, native", "Jetson, plugins")]
    for module, kind, sides, *forms in (row.values() for row in result["operators"]):
        rows.append((module, kind, "x".join(map(str, sides)), *forms))
    return "\n\n".join(
        [
            f"{result['model']}, input {'x'.join(map(str, result['input_shape']))}",
            _table(rows) if len(rows) > 1 else "It has no special operator.",
            _table(savings(result["passes"])),
            "The float graph is within {error:.1e} of PyTorch. Nothing was written.".format(**result["float_match"]),
        ]
    )


def report(result: Result) -> str:
    lines = []
    for front in result["fronts"]:
        rows = [
            ("*" * row["on_front"], row["label"], f"S {row['s_measure']:.4f}", f"{row['p50_ms']:.1f} ms")
            for row in front["rows"]
        ]
        lines += ["{device}; {data}".format(**front), _table(rows), *filter(None, [front["advice"]]), ""]
    return "\n".join([*lines, *result["notes"], "Report: {html}, {csv}, {json}".format(**result["files"])])


def prediction(result: Result) -> str:
    counts = {
        "one_pass": "{} in one pass",
        "tiled": f"{{}} in tiles of {result['tile']} pixels",
        "up_to_date": "{} up to date already",
    }
    parts = [text.format(result[key]) for key, text in counts.items() if result[key]]
    parts += [f"{len(result['failed'])} failed"] * bool(result["failed"])
    lines = ["{model} on {backend}: {0}. Results are in {out}.".format(", ".join(parts) or "no frames", **result)]
    for scene in result["scenes"]:
        mode = f"tiles of {scene['tile']} pixels" if scene["tile"] else "one pass"
        bands = ",".join(map(str, scene["bands"]))
        lines.append(f"  {scene['input']}: {mode}, bands {bands}, range {scene['range'][0]:g},{scene['range'][1]:g}")
    return "\n".join(
        [*lines, *("  {out}: {frames} frames, {dropped} dropped".format(**one) for one in result["videos"])]
    )


def metrics(result: Result) -> str:
    from edgesod.evaluate.metrics import LABELS

    source = "{model} on {backend}".format(**result) if "model" in result else "Saved maps"
    title = f"{source}: {result['images']} images, {result['empty_masks']} with an empty mask"
    parts = [title, _table([(label, f"{result[key]:.4f}") for key, label in LABELS.items()])]
    for kind, groups in result.get("groups", {}).items():
        cells = [(name, group["images"], *(f"{group[key]:.4f}" for key in LABELS)) for name, group in groups.items()]
        parts.append("\n" + _table([(kind, "images", *LABELS.values()), *cells]))
    if curves := result.get("curves"):
        rows = [(k, *(f"{value:.4f}" for value in row)) for k, row in enumerate(zip(*curves.values(), strict=True))]
        parts.append("\n" + _table([("threshold", *curves), *rows]))
    return "\n".join(parts)


def bench(result: Result) -> str:
    keys = ("p50_ms", "p90_ms", "p99_ms")
    rows = [(name, *(f"{time[key]:.2f}" for key in keys), time["runs"]) for name, time in result["latency"].items()]
    device, power, baseline = result["device"], result["power"], result["baseline"]
    lines = [
        f"{result['model']}, input {'x'.join(map(str, result['input_shape']))}",
        "{backend} on {name}".format(**device) + (f", {device['threads']} threads" if "threads" in device else ""),
        _table([("", "p50 ms", "p90 ms", "p99 ms", "runs"), *rows]),
        f"{result['images_per_second']:.1f} images/s, {result['memory']['process_mb']:.0f} MB resident",
    ]
    if power:
        units = {"watts": "{:.2f} W", "joules_per_image": "{:.4f} J per image", "temperature_c": "{:.1f} C at most"}
        parts = [unit.format(power[key]) for key, unit in (units | {"mode": "power mode {}"}).items() if power[key]]
        lines.append(", ".join(parts))
    if baseline:
        outcome = "failed with {failed}" if baseline["failed"] else "is {distance:.4f} from the float network's maps"
        lines.append(("{name} in {precision} " + outcome).format(**baseline))
    return "\n".join([*lines, f"Saved: {result['saved']}"])


def build(result: Result) -> str:
    if "trials" not in result:
        return "Prepared {model} for {device[name]}. It runs on {route}.".format(**result)
    lines = ["{model}, TensorRT {tensorrt} on {gpu}".format(**result)]
    for ops, trial in result["trials"].items():
        right = "{latency[p50_ms]:.2f} ms, distance {distance:.4f} within {tolerance:.4f}"
        lines.append(f"  {ops}: " + ("REJECTED: {rejected}" if trial["rejected"] else right).format(**trial))
    return "\n".join([*lines, "Kept the {ops} engine: {engine}".format(**result)])


def doctor(result: Result) -> str:
    rows = [
        ("ok" if one["ok"] else "NO", one["name"], " -> ".join(filter(None, [one["found"] or "none", one["fix"]])))
        for one in result["checks"]
    ]
    jobs = [("can" if can else "cannot", job) for job, can in result["can"].items()]
    return f"{_table(rows)}\n\n{_table(jobs)}"
