"""`edgesod export`: the steps from a checkpoint to a bundle, in order."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from edgesod import __version__
from edgesod.board.build import build, can_build
from edgesod.bundle import RECORD, REFERENCE, REPORT, Bundle, check_replaceable, write_bundle
from edgesod.compiler.capture import Probability, capture
from edgesod.compiler.simplify import simplify
from edgesod.errors import InputError
from edgesod.evaluate.drift import OverBudgetError
from edgesod.evaluate.reference import Reference
from edgesod.files import PathLike, write_whole
from edgesod.graph import serialise
from edgesod.models.checkpoint import SHIPPED, find_weights
from edgesod.models.factory import InputSize, assemble_repeatably
from edgesod.progress import log
from edgesod.quantize.scales import Calibration
from edgesod.report.export_page import render_export
from edgesod.runtime.predictor import Predictor
from edgesod.steps.evidence import gather_evidence
from edgesod.steps.judge import TorchBackend, judge
from edgesod.steps.options import Options
from edgesod.steps.precision import lower_targets, make_record
from edgesod.steps.targets import lower


def export(
    model: str | None = None,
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
    network, checkpoint = find_weights(model, size, source, options)
    folder = Path("exports", f"{network.name}-{network.size}-{precision}") if out is None else Path(out)
    check_replaceable(folder)
    net, preprocessing = assemble_repeatably(network, checkpoint, input_size)
    digest = checkpoint.digest if checkpoint else None
    evidence = gather_evidence(network, digest, preprocessing, data, calibration, settings)

    log.info(f"Capturing {network} at {preprocessing.height}x{preprocessing.width}.")
    module, shape = Probability(net), (batch, 3, *preprocessing.size)
    reference = Predictor(TorchBackend(module, shape), preprocessing)
    graph = simplify(capture(module, shape))
    record = evidence.record
    if record is None and precision != "fp32":
        record = make_record(graph, reference, digest, evidence)
    lowered = lower_targets(graph, reference, record, evidence, settings)
    fp32 = lower(graph, "cpu", "fp32", Calibration({}, method))
    sizes = {"fp32": len(serialise(fp32.judged))}
    findings = judge(reference, fp32.backend(), lowered, record, evidence, settings)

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
        and {"data": record.data, "images": record.images, "method": method, "recorded": record is evidence.record},
        "graph_bytes": sizes | {name: len(content) for name, content in files.items()},
        **findings,
    }
    report = render_export(manifest).encode()
    if manifest["verdict"] == "over":
        write_whole(path := folder.parent / f"{folder.name}-rejected.html", report)
        raise OverBudgetError(f"No bundle was written. The report is {path}.", manifest)
    files |= {REPORT: report} | ({RECORD: record.to_bytes()} if record else {})
    if jetson := next((one for one in lowered if one.target == "jetson"), None):
        files[REFERENCE] = Reference.make(reference, Predictor(jetson.backend(), preprocessing)).to_bytes()
    bundle = write_bundle(folder, manifest, files)
    if jetson and can_build():
        log.info(f"Wrote {bundle.path}, with the verdict {bundle.verdict.upper()}. This machine can build its engine.")
        log.info("Kept the {ops} engine: {engine}".format(**build(bundle)))
    return bundle
