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

_OF_A_GRAPH = ("graph", "fingerprint", "measured", "recorded", "verdict", "verdict_from")


def _latency(reference: Predictor, backends: dict[str, Backend]) -> dict[str, Any]:
    batch = input_batch([Scene(0).read()[0]], reference.preprocessing, reference.batch)
    return time_calls({key: partial(backend, batch) for key, backend in backends.items()}, seconds=0.6)


def _brief(drift: Drift) -> Drift:
    return {key: value for key, value in drift.items() if key != "curves"}


def _decide(result: dict[str, Any], drift: Drift, record: Record | None, max_drop: float) -> Any:
    """Add a graph's figures and verdict to its `result`. Returns the curves of the drift that has labels."""
    recorded = record.drift.get(result["fingerprint"]) if record and not has_labels(drift) else None
    recorded = recorded and recorded | {"simulated": drift["simulated"]}  # two targets may share one graph
    decisive = recorded if recorded and drift["agreement"]["holds"] else drift
    result |= {
        "measured": _brief(drift),
        "recorded": recorded and _brief(recorded),
        "verdict": verdict(decisive, max_drop),
        "verdict_from": "recorded" if decisive is recorded else "measured",
    }
    if record and has_labels(drift):
        record.drift[result["fingerprint"]] = drift
    return (recorded or drift).get("curves")


def judge(
    reference: Predictor,
    fp32: Backend,
    lowered: Sequence[Lowered],
    record: Record | None,
    evidence: Evidence,
    options: Options,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The manifest's verdict and figures, and each target's curves. Drift with enough labels is added to `record`.

    Of a target's graphs, the one with the worst verdict stands for it, and among equals the first.
    """
    results = {one.name: one.facts | {"graph": one.name, "fingerprint": fingerprint(one.judged)} for one in lowered}
    backends, curves = dict[str, Backend](), dict[str, Any]()
    if cpu := next((one for one in lowered if one.target == "cpu"), None):
        backends[cpu.name] = cpu.backend()
        latency = _latency(reference, {"fp32": fp32, options.precision: backends[cpu.name]})
    del fp32  # for a paper size, each session holds a gigabyte
    if evidence.judge:
        backends |= {one.name: one.backend() for one in lowered if one is not cpu}
        log.info(f"Validating on {len(evidence.judge)} images ({evidence.judge_name}).")
        candidates = {name: Predictor(backend, reference.preprocessing) for name, backend in backends.items()}
        drifts = measure_drift(reference, candidates, evidence.judge)
        for one in lowered:
            drift, simulated = drifts[one.name], one.target != "cpu"
            drift |= {"data": evidence.judge_name, "simulated": simulated, "device": describe_device()}
            drift["data_id"] = identify(evidence.judge)
            curves[one.name] = _decide(results[one.name], drift, record, options.max_drop)
    targets = dict[str, dict[str, Any]]()
    for target in options.targets:
        own = [results[one.name] for one in lowered if one.target == target]
        worst = max(own, key=lambda result: VERDICTS.index(result["verdict"])) if evidence.judge else own[0]
        others = [{key: result.get(key) for key in _OF_A_GRAPH} for result in own if result is not worst]
        targets[target] = worst | ({"latency": latency, "other_graphs": others} if target == "cpu" else {})
    verdicts = [result["verdict"] for result in targets.values() if evidence.judge]
    return {
        "verdict": max(verdicts, key=VERDICTS.index, default="untrained"),
        "device": describe_device(),
        "targets": targets,
    }, {target: found for target, result in targets.items() if (found := curves.get(result["graph"]))}
