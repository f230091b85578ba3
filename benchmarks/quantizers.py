"""Our quantizer beside ONNX Runtime's, NVIDIA Model Optimizer's and NNCF's, on the same weights and calibration images.

    python benchmarks/quantizers.py --data EORSSD

Ours runs without its search, so that every layer that can be is in INT8. Graphs for TensorRT are simulated on the CPU,
and get no time. The parser is that of TensorRT-RTX, which needs no GPU.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import click
import onnx
import onnx_ir as ir

from common import attempt, drift_of, print_table, shared_options, spread, workplace
from edgesod.data.datasets import Dataset, open_dataset
from edgesod.evaluate.timing import time_calls
from edgesod.files import write_whole
from edgesod.graph import macs, serialise
from edgesod.models.checkpoint import SHIPPED, find_weights
from edgesod.quantize import cpu_regions
from edgesod.quantize.calibrate import calibrate
from edgesod.quantize.scales import Calibration
from edgesod.quantize.simulate import simulator
from edgesod.report.findings import drop
from edgesod.runtime.onnx_backend import Backend
from edgesod.runtime.predictor import Predictor
from edgesod.steps.compile import compile_float
from edgesod.steps.options import Options
from edgesod.steps.precision import batches
from edgesod.steps.subject import Subject
from edgesod.steps.targets import lower
from stock import Stock

# In a process of its own, since TensorRT-RTX aborts on some graphs.
PARSE = """
import sys, tensorrt_rtx as trt
logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
network = (builder := trt.Builder(logger)).create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
parser = trt.OnnxParser(network, logger)
print("yes" if parser.parse_from_file(sys.argv[1]) else f"no: {parser.get_error(0).node_operator()}")
"""


def parses(path: Path) -> str:
    done = subprocess.run([sys.executable, "-c", PARSE, path], capture_output=True, text=True)
    return done.stdout.splitlines()[-1] if done.returncode == 0 else "aborts"


def int8_share(path: Path) -> str:
    """Of the convolutions' MACs."""
    model = ir.from_proto(onnx.shape_inference.infer_shapes(onnx.load(path)))
    sized = [node for node in model.graph if node.op_type == "Conv" and node.outputs[0].shape is not None]
    convolutions = [node for node in sized if node.inputs[1] and node.inputs[1].shape is not None]
    sources = {node: node.inputs[1] and node.inputs[1].producer() for node in convolutions}
    integer = [node for node, source in sources.items() if source and source.op_type == "DequantizeLinear"]
    return f"{sum(map(macs, integer)) / sum(map(macs, convolutions)):.1%}"


def compare(model: str, dataset: Dataset, images: int, calibration_images: int, threads: int, work: Path) -> None:
    subject = Subject.of(*find_weights(model, None, SHIPPED), None, 1)
    reference = subject.reference
    inputs = list(batches(dataset.train[:calibration_images], reference, "reading"))
    stock = Stock(subject.module, inputs, threads, work / f"{model}-edge-{inputs[0].shape[2]}-1")
    graph = compile_float(reference, [], {}).graph
    calibration = Calibration(calibrate(graph, inputs), Options.method)

    def ours(target: str, macs_per_conversion: int = cpu_regions.MACS_PER_CONVERSION) -> Path:
        with patch.object(cpu_regions, "MACS_PER_CONVERSION", macs_per_conversion):
            lowered = lower(graph, target, "int8", calibration)
        write_whole(path := stock.folder / f"{target}-{macs_per_conversion}.onnx", serialise(lowered.judged))
        return path

    def simulated(path: Path) -> Backend:
        return simulator(ir.load(path))

    def route(make: Callable[[], Path], run: Callable[[Path], Backend]) -> tuple[Path, Predictor]:
        return (path := make()), Predictor(run(path), reference.preprocessing)

    for_cpu = {
        "edgesod, CPU": (partial(ours, "cpu"), stock.in_onnx_runtime),
        "edgesod, CPU, also where INT8 is slower": (partial(ours, "cpu", 0), stock.in_onnx_runtime),
        "ONNX Runtime, min-max": (partial(stock.by_onnx_runtime, "MinMax"), stock.in_onnx_runtime),
        "ONNX Runtime, percentile": (partial(stock.by_onnx_runtime, "Percentile"), stock.in_onnx_runtime),
        "NNCF, mixed preset, in OpenVINO": (partial(stock.by_nncf, "mixed"), stock.in_openvino),
    }
    for_tensorrt = {
        "edgesod, Jetson": (partial(ours, "jetson"), simulated),
        "ONNX Runtime, symmetric": (partial(stock.by_onnx_runtime, "MinMax", True), simulated),
        "Model Optimizer, max": (partial(stock.by_model_optimizer, "max"), simulated),
        "NNCF, default preset, as ONNX": (partial(stock.by_nncf_as_onnx, "performance"), simulated),
    }
    click.echo(f"\n{model}")
    made = attempt({name: partial(route, *how) for name, how in (for_cpu | for_tensorrt).items()})
    drifts = drift_of(reference, {name: run for name, (_, run) in made.items()}, spread(dataset.test, images))
    times = time_calls({name: partial(made[name][1].backend, inputs[0]) for name in for_cpu if name in made}, 1.0)
    print_table(
        ("Quantizer", "Distance", "Drop in S", "INT8 share", "ms", "TensorRT parses"),
        (
            (
                name,
                f"{drifts[name]['distance']:.4f}",
                drop(drifts[name]),
                int8_share(path) if path.suffix == ".onnx" else "",
                f"{times[name]['p50_ms']:.1f}" if name in times else "",
                parses(path) if path.suffix == ".onnx" else "not ONNX",
            )
            for name, (path, _) in made.items()
        ),
    )


@click.command(help=__doc__)
@shared_options
def main(data: str, models: list[str], images: int, calibration_images: int, threads: int, work: str | None) -> None:
    with workplace(work, threads) as folder:
        for model in models:
            compare(model, open_dataset(data), images, calibration_images, threads, folder)


if __name__ == "__main__":
    main()
