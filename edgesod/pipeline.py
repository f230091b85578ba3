"""`edgesod export`: the steps from a checkpoint to a bundle, in order."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from edgesod import __version__
from edgesod.board.build import build_engine, can_build
from edgesod.bundle import CURVES, RECORD, REFERENCE, REPORT, Bundle, check_replaceable, write_bundle
from edgesod.data.generated import Scene
from edgesod.data.sources import Reading
from edgesod.errors import InputError
from edgesod.evaluate.drift import OverBudgetError
from edgesod.evaluate.reference import Reference
from edgesod.files import PathLike, write_whole
from edgesod.graph import serialise
from edgesod.models.checkpoint import SHIPPED, find_weights
from edgesod.models.factory import InputSize
from edgesod.models.registry import custom_options
from edgesod.progress import log
from edgesod.report.pages import render_export
from edgesod.runtime.predictor import Predictor
from edgesod.runtime.prepared import prepare
from edgesod.steps.compile import as_json, compile_float
from edgesod.steps.dry_run import special_operators
from edgesod.steps.evidence import gather_evidence
from edgesod.steps.judge import judge
from edgesod.steps.machine_code import float_twin
from edgesod.steps.options import Options
from edgesod.steps.precision import lower_targets, make_record
from edgesod.steps.subject import Subject


def export(
    model: str | nn.Module | None = None,
    precision: str = Options.precision,
    *,
    size: str | None = None,
    options: Mapping[str, object] | None = None,
    weights: PathLike | None = None,
    untrained: bool = False,
    data: PathLike | None = None,
    calibration: PathLike | None = None,
    out: PathLike | None = None,
    input_size: InputSize = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    output: int | str | None = None,
    probabilities: bool = False,
    bands: Sequence[int] | None = None,
    range: Sequence[float] | None = None,
    target: str | None = Options.target,
    batch: int = Options.batch,
    max_drop: float = Options.max_drop,
    method: str = Options.method,
    calibration_images: int = Options.calibration_images,
) -> Bundle:
    """Write a bundle to `out`, by default exports/<model>-<size>-<precision>. docs/export.md has the arguments.

    Raises `InputError` for a mistake in the call, and `OverBudgetError` if the graphs fail their validation.
    Either way, an earlier bundle at `out` stays as it was. With TensorRT and a GPU at hand, the written bundle also
    gets its engine, and `DeviceError` says that none was right.
    """
    settings = Options(precision, target, batch, max_drop, method, calibration_images)
    if untrained and weights is not None:
        raise InputError("Pass either --weights or --untrained, not both.")
    source = None if untrained else SHIPPED if weights is None else weights
    options = {**(options or {}), **custom_options(mean, std, output, probabilities)}
    network, checkpoint = find_weights(model, size, source, options)
    folder = (
        Path("exports", f"{network.name.replace(':', '.')}-{network.size}-{precision}") if out is None else Path(out)
    )
    check_replaceable(folder)
    reference = Subject.of(network, checkpoint, input_size, batch).reference
    preprocessing, digest = reference.preprocessing, checkpoint.digest if checkpoint else None
    evidence = gather_evidence(network, digest, preprocessing, data, calibration, settings, Reading.of(bands, range))

    log.info(f"Capturing {network} at {preprocessing.height}x{preprocessing.width}.")
    probes = [sample.read()[0] for sample in evidence.judge[:4] or [Scene(0)]]
    compiled = compile_float(reference, probes, checkpoint.ranges if checkpoint else {})
    record = evidence.record
    if record is None and precision != "fp32":
        record = make_record(compiled.graph, reference, digest, evidence)
    lowered = lower_targets(compiled, reference, record, evidence, settings)
    sizes = {"fp32": len(serialise(compiled.fp32.judged))}
    findings, curves = judge(
        reference, float_twin(compiled, lowered, preprocessing, precision), lowered, record, evidence, settings
    )

    files = {name: serialise(one) for result in lowered for name, one in result.graphs.items()}
    manifest = {
        "edgesod": __version__,
        "model": network.name,
        "size": network.size,
        "options": dict(network.options),
        "trained": checkpoint is not None,
        "weights": checkpoint and {"digest": digest, **checkpoint.notes},
        "precision": precision,
        "batch": batch,
        "preprocessing": asdict(preprocessing),
        "max_drop": max_drop,
        "calibration": record
        and {"data": record.data, "images": record.images, "method": method, "recorded": record is evidence.record}
        | {"learned_ranges": len(compiled.learned)},
        "graph_bytes": sizes | {name: len(content) for name, content in files.items()},
        **as_json(compiled),
        **findings,
    }
    report = render_export(manifest)
    if manifest["verdict"] == "over":
        write_whole(path := folder.parent / f"{folder.name}-rejected.html", report)
        raise OverBudgetError(f"No bundle was written. The report is {path}.", manifest)
    files |= {REPORT: report} | ({CURVES: json.dumps(curves).encode()} if curves else {})
    files |= {RECORD: record.to_bytes()} if record else {}
    if jetson := next((one for one in lowered if one.target == "jetson"), None):
        files[REFERENCE] = Reference.make(reference, Predictor(jetson.backend(), preprocessing)).to_bytes()
    bundle = write_bundle(folder, manifest, files)
    if cpu := next((one for one in lowered if one.target == "cpu"), None):
        prepare(bundle, cpu.code)
    if jetson and can_build():
        log.info(f"Wrote {bundle.path}, with the verdict {bundle.verdict.upper()}. This machine can build its engine.")
        log.info("Kept the {ops} engine: {engine}".format(**build_engine(bundle)))
    return bundle


def dry_run(
    model: str | nn.Module | None = None,
    *,
    size: str | None = None,
    options: Mapping[str, object] | None = None,
    weights: PathLike | None = None,
    input_size: InputSize = None,
    batch: int = Options.batch,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    output: int | str | None = None,
    probabilities: bool = False,
) -> dict[str, Any]:
    """Compile and check a network as `export` does, and say how it is lowered. It needs no weights."""
    options = {**(options or {}), **custom_options(mean, std, output, probabilities)}
    subject = Subject.of(*find_weights(model, size, weights, options), input_size, Options(batch=batch).batch)
    compiled = compile_float(subject.reference, [Scene(0).read()[0]], {})
    return {
        "model": str(subject.network),
        "input_shape": list(subject.reference.backend.input_shape),
        "operators": special_operators(compiled.graph),
        **as_json(compiled),
    }
