"""An export's figures in words, for the terminal and the page alike."""

from typing import Any

from edgesod.evaluate.drift import MIN_LABELLED, Drift, has_labels

Manifest = dict[str, Any]


def origin(drift: Drift, recorded: bool) -> str:
    how = "simulated" if drift["simulated"] else "measured"
    return f"{how}{' earlier (recorded)' if recorded else ' here'} on {drift['images']} images ({drift['data']})"


def drop(drift: Drift) -> str:
    accuracy = drift["accuracy"]
    low, high = accuracy["interval"]
    return f"{accuracy['drop']:+.4f} (95% interval {low:+.4f} to {high:+.4f})"


def agreement(drift: Drift) -> str:
    found = drift["agreement"]
    faults = {"invented_in_empty": ", {} in an empty scene", "not_finite": ", {} maps not finite"}
    broken = "".join(text.format(found[key]) for key, text in faults.items() if found[key])
    return (
        f"{'holds' if found['holds'] else 'FAILS'}: mask overlap {found['overlap']:.3f}, "
        f"{found['gained']} gained and {found['lost']} lost of {found['objects']} objects{broken}"
    )


def _reason(result: dict[str, Any], max_drop: float) -> str:
    drift = result[result["verdict_from"]]
    if not drift["agreement"]["holds"]:
        return "it does not find the same objects as the float network"
    if not has_labels(drift):
        return f"it agrees with the float network, but a drop takes at least {MIN_LABELLED} labelled images to measure"
    side = {"within": "is under", "over": "is above", "unconfirmed": "straddles"}[result["verdict"]]
    return f"the interval of its {result['verdict_from']} drop in S-measure {side} {max_drop:g}"


def explain(manifest: Manifest) -> str:
    """The verdict and its reason, in one sentence."""
    if manifest["verdict"] == "untrained":
        return "UNTRAINED: the weights are random, so this bundle is for timing only."
    deciding = {key: result for key, result in manifest["targets"].items() if result["verdict"] == manifest["verdict"]}
    reason = _reason(next(iter(deciding.values())), manifest["max_drop"])
    same = [key for key, result in deciding.items() if _reason(result, manifest["max_drop"]) == reason]
    return f"{manifest['verdict'].upper()} ({', '.join(same)}): {reason}."


def advice(manifest: Manifest) -> str | None:
    """A warning if INT8 gained no time where it was timed."""
    latency = manifest["targets"].get("cpu", {}).get("latency", {})
    if "int8" not in latency or latency["int8"]["p50_ms"] < latency["fp32"]["p50_ms"]:
        return None
    return (
        "INT8 is no faster than float on this CPU. To run here, use --precision fp16, which has the speed of FP32 "
        "at half its size. This says nothing about the Jetson."
    )


def savings(passes: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    """A table of what each pass that changed anything saved, between the work at the start and at the end."""

    def row(label: str, sign: str, nodes: int, macs: int, fft_points: int) -> tuple[str, ...]:
        return label, f"{nodes:{sign},}", f"{macs / 1e6:{sign},.1f}", f"{fft_points:{sign},}"

    work = [[one[key] for key in ("nodes", "macs", "fft_points")] for one in passes]
    changes = [
        row(one["pass"], "+", *(new - old for old, new in zip(before, after, strict=True)))
        for one, before, after in zip(passes[1:], work, work[1:], strict=False)
        if before != after
    ]
    return [
        ("Pass", "Nodes", "MMAC", "FFT points"),
        row("captured", "", *work[0]),
        *changes,
        row("compiled", "", *work[-1]),
    ]
