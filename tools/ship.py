"""Make a trained checkpoint the shipped one, or renew the shipped calibration record after a compiler change.

    python tools/ship.py --data EORSSD --weights runs/pcfnet/best.safetensors
    python tools/ship.py --data EORSSD --model pcfnet

The test split is only scored. Nothing is chosen by it.
"""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

import edgesod
from edgesod.bundle import RECORD
from edgesod.cli import text
from edgesod.models.checkpoint import SHIPPED, find_weights

CREDIT = (
    "Trained on EORSSD, collected and labelled by Qijian Zhang, Runmin Cong, Chongyi Li, Ming-Ming Cheng, Yuming Fang, "
    "Xiaochun Cao, Yao Zhao and Sam Kwong (IEEE TIP 30, 2021). They ask for a citation and state no licence; the "
    "imagery is from Google Earth."
)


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
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint.save(path := Path(scratch, "weights.safetensors"))
        record = None
        for precision in ("int8", "fp16", "fp32"):  # each export adds its graphs' drift to the record
            bundle = edgesod.export(
                None, precision, weights=path, data=data, calibration=record, out=Path(scratch, precision)
            )
            click.echo(text.export({"bundle": None, **bundle.manifest}) + "\n")
            record = bundle.path / RECORD
        drift = bundle.manifest["targets"]["cpu"]["measured"]
        notes = checkpoint.notes | {"credit": CREDIT, "test": {"data": drift["data"], **drift["accuracy"]["float"]}}
        replace(checkpoint, notes=notes).save(network.shipped_weights)
        shutil.copyfile(bundle.path / RECORD, network.shipped_record)


if __name__ == "__main__":
    main()
