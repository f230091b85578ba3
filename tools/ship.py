"""Make a trained checkpoint the shipped one, or renew the shipped calibration record after a compiler change.

    python tools/ship.py --data EORSSD --weights runs/pcfnet/best.safetensors
    python tools/ship.py --data EORSSD --model pcfnet

The test split is only scored. Nothing is chosen by it.
"""

from dataclasses import replace

import click
import numpy as np

from edgesod.cli import text
from edgesod.data.images import Floats
from edgesod.files import sha256, write_whole
from edgesod.models.checkpoint import SHIPPED, find_weights
from edgesod.runtime.onnx_backend import Backend
from edgesod.steps.compile import compile_float
from edgesod.steps.evidence import gather_evidence
from edgesod.steps.judge import judge
from edgesod.steps.options import PRECISIONS, Options
from edgesod.steps.precision import lower_targets, make_record
from edgesod.steps.subject import Subject

CREDIT = (
    "Trained on EORSSD, collected and labelled by Qijian Zhang, Runmin Cong, Chongyi Li, Ming-Ming Cheng, Yuming Fang, "
    "Xiaochun Cao, Yao Zhao and Sam Kwong (IEEE TIP 30, 2021). They ask for a citation and state no licence; the "
    "imagery is from Google Earth."
)


class Remembering:
    """PyTorch is the slowest of what is judged, and its maps are the same for every precision."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.input_shape, self._maps = backend, backend.input_shape, dict[str, Floats]()

    def __call__(self, batch: Floats) -> Floats:
        if (key := sha256(batch.tobytes())) not in self._maps:
            self._maps[key] = self._backend(batch)
        return self._maps[key].copy()


@click.command(help=__doc__)
@click.option("--data", required=True)
@click.option("--model")
@click.option("--weights", default=SHIPPED)
def main(data: str, model: str | None, weights: str) -> None:
    network, checkpoint = find_weights(model, None, weights)
    assert checkpoint is not None
    # Vectors stay in FP32: they are few, and a normalisation's variance can leave FP16's range.
    halved = {name: array.astype(np.float16) if array.ndim > 1 else array for name, array in checkpoint.tensors.items()}
    checkpoint = replace(checkpoint, tensors=halved)
    reference = Subject.of(network, checkpoint, None, 1).reference
    options = {precision: Options(precision) for precision in reversed(PRECISIONS)}
    evidence = gather_evidence(network, "new", reference.preprocessing, data, None, options["int8"])
    compiled = compile_float(reference, [sample.read()[0] for sample in evidence.judge[:4]], checkpoint.ranges)
    record = make_record(compiled.graph, reference, checkpoint.digest, evidence)
    reference.backend = Remembering(reference.backend)
    for precision, settings in options.items():  # each adds its graphs' drift to the record
        lowered = lower_targets(compiled, reference, record, evidence, settings)
        findings = judge(reference, compiled.fp32.backend(), lowered, record, evidence, settings)[0]
        about = {"model": network.name, "size": network.size, "options": {}, "trained": True, "precision": precision}
        click.echo(text.export(about | findings | {"bundle": None, "max_drop": settings.max_drop}) + "\n")
    if weights != SHIPPED:
        drift = findings["targets"]["cpu"]["measured"]
        notes = checkpoint.notes | {"credit": CREDIT, "test": {"data": drift["data"], **drift["accuracy"]["float"]}}
        replace(checkpoint, notes=notes).save(network.shipped_weights)
    write_whole(network.shipped_record, record.to_bytes())


if __name__ == "__main__":
    main()
