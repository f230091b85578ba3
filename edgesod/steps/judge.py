"""The verdict, from the graphs that will ship, against the network in PyTorch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from edgesod.data.generated import Scene
from edgesod.data.images import Floats
from edgesod.evaluate.drift import VERDICTS, has_labels, measure_drift, verdict
from edgesod.evaluate.timing import describe_device, time_calls
from edgesod.graph import fingerprint
from edgesod.progress import log
from edgesod.quantize.record import Record
from edgesod.runtime.onnx_backend import Backend
from edgesod.runtime.predictor import Predictor, chunks, input_batch
from edgesod.steps.evidence import Evidence
from edgesod.steps.options import Options
from edgesod.steps.targets import Lowered

#: In probability, at the 99.9th percentile: spectral code is ill-conditioned at single pixels.
FLOAT_TOLERANCE = 1e-3


class TorchBackend:
    def __init__(self, module: nn.Module, input_shape: tuple[int, ...]) -> None:
        self.module, self.input_shape = module.eval(), input_shape

    def __call__(self, batch: Floats) -> Floats:
        with torch.inference_mode():
            probability: Floats = self.module(torch.from_numpy(batch)).numpy()
        return probability


def float_error(reference: Predictor, fp32: Backend, evidence: Evidence) -> float:
    """How far the FP32 graph is from PyTorch, on the worst of a few images and a flat one."""
    images = [sample.read()[0] for sample in evidence.judge[:4] or [Scene(0)]] + [np.full((8, 8, 3), 90, np.uint8)]
    inputs = [input_batch(chunk, reference.preprocessing, reference.batch) for chunk in chunks(images, reference.batch)]
    errors = np.concatenate([np.abs(reference.backend(batch) - fp32(batch)) for batch in inputs])
    return float(np.percentile(np.nan_to_num(errors, nan=1.0), 99.9, axis=(1, 2, 3)).max())


def _latency(reference: Predictor, backends: dict[str, Backend]) -> dict[str, Any]:
    batch = input_batch([Scene(0).read()[0]], reference.preprocessing, reference.batch)
    return time_calls({key: partial(backend, batch) for key, backend in backends.items()}, seconds=0.6)


def judge(
    reference: Predictor,
    fp32: Backend,
    lowered: Sequence[Lowered],
    record: Record | None,
    evidence: Evidence,
    options: Options,
) -> dict[str, Any]:
    """The manifest's verdict and its figures. Drift that was measured with enough labels is added to `record`."""
    error = float_error(reference, fp32, evidence)
    targets = {one.target: {"fingerprint": fingerprint(one.judged), **one.facts} for one in lowered}
    backends = {one.target: one.backend() for one in lowered if one.target == "cpu"}
    if "cpu" in targets:
        targets["cpu"]["latency"] = _latency(reference, {"fp32": fp32, options.precision: backends["cpu"]})
    del fp32  # for a paper size, each session holds a gigabyte
    overall = "untrained"
    if evidence.judge:
        backends |= {one.target: one.backend() for one in lowered if one.target != "cpu"}
        log.info(f"Validating on {len(evidence.judge)} images ({evidence.judge_name}).")
        candidates = {target: Predictor(backend, reference.preprocessing) for target, backend in backends.items()}
        for target, drift in measure_drift(reference, candidates, evidence.judge).items():
            result = targets[target]
            drift |= {"data": evidence.judge_name, "simulated": target != "cpu", "device": describe_device()}
            recorded = record.drift.get(result["fingerprint"]) if record and not has_labels(drift) else None
            decisive = recorded if recorded and drift["agreement"]["holds"] else drift
            result |= {"measured": drift, "recorded": recorded, "verdict": verdict(decisive, options.max_drop)}
            result["verdict_from"] = "recorded" if decisive is recorded else "measured"
            if record and has_labels(drift):
                record.drift[result["fingerprint"]] = drift
        overall = max((result["verdict"] for result in targets.values()), key=VERDICTS.index)
    return {
        "verdict": overall if error <= FLOAT_TOLERANCE else "over",
        "float_match": {"error": error, "tolerance": FLOAT_TOLERANCE},
        "device": describe_device(),
        "targets": targets,
    }
