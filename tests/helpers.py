import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import rasterio
import torch
from click.testing import CliRunner

from binding import Operator
from cases import Case
from edgesod.cli import main
from edgesod.compiler.capture import capture
from edgesod.compiler.simplify import simplify
from edgesod.data.generated import Scene
from edgesod.data.preprocess import Preprocessing
from edgesod.graph import DOMAIN, constant, serialise, shape
from edgesod.native.compile import compile_graph
from edgesod.quantize.calibrate import calibrate
from edgesod.quantize.scales import Calibration
from edgesod.runtime.executable import this_cpu
from edgesod.runtime.native_backend import NativeBackend
from edgesod.steps.targets import lower

TESTS = Path(__file__).parent


class Function(torch.nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleDict(layers)

    def forward(self, x):
        return self.function(x, **self.layers)


def noise(*sides, seed=0):
    return np.random.default_rng(seed).standard_normal(sides, np.float32)


def compiled(module, x):
    simplify(model := capture(module.eval(), x.shape))
    return model


def eager(module, x):
    with torch.no_grad():
        return module.eval()(torch.from_numpy(x)).numpy()


def lowered(model, target, precision="fp32", batches=(), method="mse", in_float=(), plain=False):
    statistics = calibrate(model, batches) if precision != "fp32" else {}
    return lower(model, target, precision, Calibration(statistics, method), in_float, plain)


needs_machine_code = pytest.mark.skipif(not this_cpu(), reason="needs Linux on x86-64 with AVX2")


def native(graph, threads=2, cpu=None, detours=False):
    """A detour would hide a rule that no longer fits, so one must be expected."""
    code = compile_graph(graph, cpu or this_cpu())
    assert bool(code.detours) == detours
    return NativeBackend(code, threads)


def op_types(model):
    return [node.op_type for node in model.graph]


def fused(model):
    """The operators that ONNX Runtime runs for a graph that the ONNX checker passes."""
    onnx.checker.check_model(serialise(model), full_check=True)
    with tempfile.TemporaryDirectory() as folder:
        settings = onnxruntime.SessionOptions()
        settings.optimized_model_filepath, settings.log_severity_level = f"{folder}/fused.onnx", 3
        onnxruntime.InferenceSession(serialise(model), settings)
        return [node.op_type for node in onnx.load(settings.optimized_model_filepath).graph.node]


def assert_close(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert np.isfinite(actual).all()
    assert np.abs(actual - expected).max() <= tolerance


def cli(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments])


def cli_json(*arguments):
    result = cli(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def refusal(*arguments):
    """The one message of a command that must exit with 2."""
    result = cli(*arguments)
    assert result.exit_code == 2, result.output
    assert not result.stdout
    assert "Traceback" not in result.stderr
    return result.stderr


def write_scenes(images, masks, numbers, side=128):
    for number in numbers:
        rgb, mask = Scene(number).draw()
        for folder, suffix, pixels in ((images, "jpg", rgb[..., ::-1]), (masks, "png", mask * np.uint8(255))):
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
                cv2.imwrite(str(folder / f"{number:04}.{suffix}"), cv2.resize(pixels, (side, side - 16)))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def lint_tensorrt(model):
    """The Q/DQ rules of TensorRT 10.3, some of which TensorRT-RTX does not enforce. Returns the INT8 layers."""
    assert not model.functions
    layers = []
    for node in model.graph:
        assert node.op_type not in ("DFT", "BatchNormalization")
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            continue
        source, scale, zero = node.inputs[0], constant(node.inputs[1]), constant(node.inputs[2])
        assert zero.dtype == np.int8
        assert not zero.any()
        assert np.isfinite(scale).all()
        assert (scale >= np.finfo(scale.dtype).smallest_normal).all()
        if constant(source) is None:
            assert scale.ndim == 0
            assert node.op_type == "DequantizeLinear" or source.dtype == node.inputs[1].dtype
            after = {user.op_type for user in node.outputs[0].consumers()}
            assert after <= ({"DequantizeLinear"} if node.op_type == "QuantizeLinear" else {"Conv", "MatMul", "Add"})
            continue
        ((layer, index),) = node.outputs[0].uses()
        axis = {"Conv": 0, "MatMul": 1}[layer.op_type]
        assert (index, source.dtype, node.attributes["axis"].value) == (1, ir.DataType.INT8, axis)
        assert scale.shape == (shape(source)[axis],)
        assert layer.inputs[0].producer().op_type == "DequantizeLinear"
        assert all(constant(bias).dtype == scale.dtype for bias in layer.inputs[2:] if bias)
        layers.append(layer)
    return layers


def in_tensorrt_rtx(script, *arguments):
    """In a process of its own, since TensorRT-RTX aborts on some graphs."""
    if not importlib.util.find_spec("tensorrt_rtx"):
        pytest.skip("needs the rtx extra, on x86-64 Linux")
    done = subprocess.run([sys.executable, TESTS / script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def build_in_tensorrt(graph, *timing_cache):
    assert in_tensorrt_rtx("build_engine.py", graph, *timing_cache) > 100_000


def check_plugin_nodes(model, library, folder):
    """The C interface takes each node, to the right shapes, and NVIDIA's parser hands its attributes to a creator."""
    expected = []
    for index, node in enumerate(node for node in model.graph if node.domain == DOMAIN):
        attributes = {key: one.value for key, one in node.attributes.items() if not key.startswith("plugin_")}
        op = Operator(library, Case(node.op_type, [shape(value) for value in node.inputs], attributes))
        assert op.output_shapes == [shape(value) for value in node.outputs]
        assert {value.dtype.name for value in (*node.inputs, *node.outputs)} in ({"FLOAT"}, {"FLOAT16"})
        inputs, outputs = (
            [ir.val(f"{side}{i}", v.dtype, v.shape) for i, v in enumerate(values)]
            for side, values in (("x", node.inputs), ("y", node.outputs))
        )
        alone = ir.node(node.op_type, inputs, node.attributes, domain=DOMAIN, outputs=outputs)
        graph = ir.Graph(inputs, outputs, nodes=[alone], opset_imports=dict(model.opset_imports), name="alone")
        ir.save(ir.Model(graph, ir_version=model.ir_version), folder / f"{index:04}.onnx")
        typed = {
            key: np.array(value, "f4" if isinstance(value, float) else "i4", ndmin=1)
            for key, value in attributes.items()
        }
        expected.append(
            [node.op_type, {key: [array.dtype.name.upper(), array.tolist()] for key, array in typed.items()}]
        )
    assert not expected or in_tensorrt_rtx("parse_plugins.py", json.dumps(library.schemas()), folder) == expected
    return [op_type for op_type, _ in expected]


class Redness:
    """A backend whose every pixel depends on that pixel alone: its red value."""

    preprocessing = Preprocessing(32, 32, (0, 0, 0), (1, 1, 1))

    def __init__(self, batch=1):
        self.input_shape, self.runs = (batch, 3, 32, 32), 0

    def __call__(self, batch):
        self.runs += 1
        return batch[:, :1].copy()


def write_geotiff(path, pixels, **profile):
    """H×W×bands, by default at half a metre in UTM zone 33."""
    height, width, count = pixels.shape
    profile = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)} | profile
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=pixels.dtype, **profile) as dataset:
        dataset.write(np.moveaxis(pixels, 2, 0))
    return path
