"""The stock routes: what one would run without edgesod, each with its documented settings for the least latency."""

import io
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization

from edgesod.bundle import INPUT
from edgesod.compiler.capture import quiet
from edgesod.data.images import Floats
from edgesod.runtime.onnx_backend import Backend, OnnxBackend

os.environ["CI"] = "true"  # OpenVINO and NNCF then send no usage data
_CPU = torch.cpu.get_capabilities()
#: Without VNNI, x86 adds pairs of products in 16 bits, and ONNX Runtime advises weights of 7 bits.
SATURATES = _CPU.get("avx2", False) and not (_CPU["avx512_vnni"] or _CPU["avx_vnni"])


@contextmanager
def silent() -> Iterator[None]:
    with quiet(), redirect_stdout(io.StringIO()):
        yield


class Call:
    def __init__(self, input_shape: tuple[int, ...], run: Callable[[Floats], Floats]) -> None:
        self.input_shape, self._run = input_shape, run

    def __call__(self, batch: Floats) -> Floats:
        return self._run(batch)


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, batches: Sequence[Floats]) -> None:
        self._supply = iter(batches)

    def get_next(self) -> dict[str, Floats] | None:
        return next(({INPUT: batch} for batch in self._supply), None)


def _run_model_optimizer(source: Path, images: Floats, method: str, path: Path) -> None:
    with silent():
        from modelopt.onnx.quantization import quantize

        options = {"calibration_method": method, "calibration_eps": ["cpu"], "high_precision_dtype": "fp32"}
        quantize(str(source), "int8", images, output_path=str(path), **options)


class Stock:
    """One network's routes. Files in `folder` are made once, so give each network and shape its own."""

    def __init__(self, module: torch.nn.Module, calibration: Sequence[Floats], threads: int, folder: Path) -> None:
        self.module, self.calibration, self.threads, self.folder = module.eval(), calibration, threads, folder
        self.shape = calibration[0].shape
        folder.mkdir(parents=True, exist_ok=True)

    def _file(self, name: str, make: Callable[[Path], object]) -> Path:
        if not (path := self.folder / name).exists():
            with silent():
                make(path)
        return path

    def in_pytorch(self, compiled: bool = False) -> Backend:
        module: Any = deepcopy(self.module).to(memory_format=torch.channels_last)
        module = torch.compile(module, options={"freezing": True}) if compiled else module

        @torch.no_grad()
        def run(batch: Floats) -> Floats:
            return module(torch.from_numpy(batch).contiguous(memory_format=torch.channels_last)).numpy()

        with silent():
            run(self.calibration[0])
        return Call(self.shape, run)

    @cached_property
    def exported(self) -> Path:
        example = (torch.from_numpy(self.calibration[0]),)
        options: dict[str, Any] = {"input_names": [INPUT], "external_data": False, "verbose": False}
        return self._file("float.onnx", lambda path: torch.onnx.export(self.module, example, path, **options))

    def by_onnx_runtime(self, method: str, symmetric: bool = False) -> Path:
        """Per-channel Q/DQ on the layers. `symmetric` is its recipe for TensorRT."""
        prepared = self._file(
            "prepared.onnx", lambda path: quantization.quant_pre_process(self.exported, path, skip_symbolic_shape=True)
        )
        options = {
            "per_channel": True,
            "reduce_range": SATURATES and not symmetric,
            "calibrate_method": quantization.CalibrationMethod[method],
            "activation_type": quantization.QuantType.QInt8 if symmetric else quantization.QuantType.QUInt8,
            "op_types_to_quantize": ["Conv", "Relu"] + ["Add", "Concat", "Resize", "MaxPool"] * (not symmetric),
            "extra_options": {"ActivationSymmetric": symmetric, "QuantizeBias": not symmetric},
        }
        return self._file(
            f"ort-{method}-{symmetric}.onnx",
            lambda path: quantization.quantize_static(prepared, path, _Reader(self.calibration), **options),
        )

    def by_model_optimizer(self, method: str) -> Path:
        """In a process of its own, since it patches ONNX Runtime's quantizer."""

        def make(path: Path) -> None:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                pool.submit(
                    _run_model_optimizer, self.exported, np.concatenate(self.calibration), method, path
                ).result()

        return self._file(f"modelopt-{method}.onnx", make)

    def _by_nncf(self, model: Any, preset: str, feed: Callable[[Floats], object]) -> Any:
        import nncf

        dataset = nncf.Dataset(self.calibration, feed)
        return nncf.quantize(model, dataset, preset=nncf.QuantizationPreset(preset), subset_size=len(self.calibration))

    def by_nncf_as_onnx(self, preset: str) -> Path:
        def make(path: Path) -> None:
            onnx.save(self._by_nncf(onnx.load(self.exported), preset, lambda batch: {INPUT: batch}), path)

        return self._file(f"nncf-{preset}.onnx", make)

    @cached_property
    def for_openvino(self) -> Path:
        """The ONNX file if OpenVINO reads it, and else its own conversion from PyTorch."""
        import openvino

        def convert(path: Path) -> None:
            program = torch.export.export(self.module, (torch.tensor(self.calibration[0]),))
            # OpenVINO has no rule for `mT`, nor for the FFTs of a full decomposition. The empty table avoids both.
            model = openvino.convert_model(program.run_decompositions({}), input=list(self.shape))
            openvino.save_model(model, path, compress_to_fp16=False)

        # In a process of its own, since some graphs crash its reader.
        reading = [sys.executable, "-c", "import openvino, sys; openvino.Core().read_model(sys.argv[1])"]
        failed = subprocess.run([*reading, self.exported], capture_output=True, check=False).returncode
        return self._file("float.xml", convert) if failed else self.exported

    def by_nncf(self, preset: str) -> Path:
        import openvino

        def make(path: Path) -> None:
            model = self._by_nncf(openvino.Core().read_model(self.for_openvino), preset, lambda batch: batch)
            openvino.save_model(model, path, compress_to_fp16=False)

        return self._file(f"nncf-{preset}.xml", make)

    def in_onnx_runtime(self, path: Path) -> Backend:
        return OnnxBackend(path.read_bytes(), self.threads)

    def in_openvino(self, path: Path, precision: str = "f32") -> Backend:
        import openvino

        config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": self.threads}
        config |= {"INFERENCE_PRECISION_HINT": precision}
        request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
        return Call(self.shape, lambda batch: request.infer(batch, share_inputs=True)[0])


onnxruntime.set_default_logger_severity(3)
