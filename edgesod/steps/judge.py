"""The verdict, from the graphs that will ship, against the network in PyTorch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from edgesod.data.datasets import identify
from edgesod.data.generated import Scene
from edgesod.evaluate.drift import VERDICTS, Drift, has_labels, measure_drift, verdict
from edgesod.evaluate.timing import time_calls
from edgesod.graph import fingerprint
from edgesod.progress import log
from edgesod.quantize.record import Record
from edgesod.runtime.machine import describe_device
from edgesod.runtime.onnx_backend import Backend
from edgesod.runtime.predictor import Predictor, input_batch
from edgesod.steps.evidence import Evidence
from edgesod.steps.options import Options
from edgesod.steps.targets import Lowered


def _latency(reference: Predictor, backends: dict[str, Backend]) -> dict[str, Any]:
    batch = input_batch([Scene(0).read()[0]], reference.preprocessing, reference.batch)
    return time_calls({key: partial(backend, batch) for key, backend in backends.items()}, seconds=0.6)


def _brief(drift: Drift) -> Drift:
    return {key: value for key, value in drift.items() if key != "curves"}


def judge(
    reference: Predictor,
    fp32: Backend,
    lowered: Sequence[Lowered],
    record: Record | None,
    evidence: Evidence,
    options: Options,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The manifest's verdict and figures, and each target's curves. Drift with enough labels is added to `record`."""
    targets = {one.target: {"fingerprint": fingerprint(one.judged), **one.facts} for one in lowered}
    backends = {one.target: one.backend() for one in lowered if one.target == "cpu"}
    if "cpu" in targets:
        targets["cpu"]["latency"] = _latency(reference, {"fp32": fp32, options.precision: backends["cpu"]})
    del fp32  # for a paper size, each session holds a gigabyte
    overall, curves = "untrained", {}
    if evidence.judge:
        backends |= {one.target: one.backend() for one in lowered if one.target != "cpu"}
        log.info(f"Validating on {len(evidence.judge)} images ({evidence.judge_name}).")
        candidates = {target: Predictor(backend, reference.preprocessing) for target, backend in backends.items()}
        for target, drift in measure_drift(reference, candidates, evidence.judge).items():
            result = targets[target]
            drift |= {"data": evidence.judge_name, "simulated": target != "cpu", "device": describe_device()}
            drift["data_id"] = identify(evidence.judge)
            recorded = record.drift.get(result["fingerprint"]) if record and not has_labels(drift) else None
            recorded = recorded and recorded | {"simulated": target != "cpu"}  # two targets may share one graph
            decisive = recorded if recorded and drift["agreement"]["holds"] else drift
            if own := (recorded or drift).get("curves"):
                curves[target] = own
            result |= {
                "measured": _brief(drift),
                "recorded": recorded and _brief(recorded),
                "verdict": verdict(decisive, options.max_drop),
            }
            result["verdict_from"] = "recorded" if decisive is recorded else "measured"
            if record and has_labels(drift):
                record.drift[result["fingerprint"]] = drift
        overall = max((result["verdict"] for result in targets.values()), key=VERDICTS.index)
    return {
        "verdict": overall,
        "device": describe_device(),
        "targets": targets,
    }, curves
