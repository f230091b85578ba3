"""From images to a record, and from the record to each target's graphs."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict
from functools import partial

import onnx_ir as ir

from edgesod.data.images import Floats
from edgesod.evaluate.drift import Readable
from edgesod.progress import log, track
from edgesod.quantize.calibrate import calibrate
from edgesod.quantize.record import Record
from edgesod.quantize.regions import layers
from edgesod.quantize.scales import Calibration
from edgesod.quantize.search import choose, search
from edgesod.runtime.onnx_backend import Backend
from edgesod.runtime.overlap import chunks
from edgesod.runtime.predictor import Predictor, input_batch
from edgesod.steps.compile import Compiled
from edgesod.steps.evidence import Evidence
from edgesod.steps.machine_code import choose_route
from edgesod.steps.options import Options
from edgesod.steps.targets import Lowered, lower


def batches(samples: Sequence[Readable], like: Predictor, label: str) -> Iterator[Floats]:
    for chunk in chunks(track(samples, label), like.batch):
        yield input_batch([sample.read()[0] for sample in chunk], like.preprocessing, like.batch)


def make_record(model: ir.Model, reference: Predictor, weights: str | None, evidence: Evidence) -> Record:
    log.info(f"Calibrating on {len(evidence.calibration)} images ({evidence.calibration_name}).")
    tensors = calibrate(model, batches(evidence.calibration, reference, "calibrating"))
    return Record(weights, reference.preprocessing, evidence.calibration_name, len(evidence.calibration), tensors)


def lower_targets(
    compiled: Compiled, reference: Predictor, record: Record | None, evidence: Evidence, options: Options
) -> list[Lowered]:
    """Each target's graphs. With images to search on, new INT8 plans go into `record`; else its own are used."""
    model, calibration = compiled.graph, Calibration(record.tensors if record else {}, options.method, compiled.learned)

    def graphs(target: str, in_float: Collection[str] = ()) -> list[Lowered]:
        make = partial(lower, model, target, options.precision, calibration, in_float)
        return choose_route(make(), make(plain=True), reference.preprocessing) if target == "cpu" else [make()]

    if record is None or options.precision != "int8":
        return [one for target in options.targets for one in graphs(target)]

    def trial(target: str, in_float: Collection[str]) -> Backend:
        """Of the CPU's graphs, the plain one rounds more."""
        return lower(model, target, "int8", calibration, in_float, plain=True).backend()

    probes = [(batch, reference.backend(batch)) for batch in batches(evidence.search, reference, "probing")]
    lowered = []
    for target in options.targets:
        if probes:
            log.info(f"Searching for layers to keep in float ({target}).")
            found = search(list(layers(model.graph)), partial(trial, target), probes, options.max_drop)
            record.plans[target], record.sensitivity[target] = found
        in_float = choose(record.plans[target], options.max_drop).in_float if target in record.plans else []
        for one in graphs(target, in_float):
            one.facts["sensitivity"] = list(map(asdict, record.sensitivity.get(target, [])))
            lowered.append(one)
    return lowered
