"""Everything that a CUDA machine without TensorRT can check, and the kernels' speed beside PyTorch's.

    python plugins/check/on_gpu.py

It needs nvcc, CMake, compute-sanitizer, and PyTorch with CUDA, which brings cuFFT and cuda-bindings. It fails on a
wrong result or a sanitizer's finding. A missed speed target is only marked.
"""

import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from binding import Library, Operator
from cases import CASES, LONG, NETWORK_SHAPES, Case

sys.path.insert(0, str(Path(__file__).parents[2]))
from edgesod.runtime.cuda import Replay, describe_gpu
from edgesod.runtime.plugins import KERNELS, run_cmake

#: Relative to the largest value. FP16 adds the rounding of the result.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3}
#: How many times faster than PyTorch each operator is meant to be.
TARGETS = {"FFT": 1, "SpectralFilter": 2, "DynamicConv": 2}
REPEATS = 50


def in_pytorch(case: Case, inputs: Sequence[Tensor]) -> Callable[[], Tensor]:
    """The operator as a network would write it. Complex tensors are assembled ahead of the call."""
    x, given = inputs[0], case.attributes
    if case.op_type == "DynamicConv":
        kernels, dilations = inputs[1].flatten(0, 1)[:, None], given["dilations"]
        pads = [side // 2 * step for side, step in zip(kernels.shape[2:], dilations, strict=True)]
        return lambda: F.conv2d(x.flatten(0, 1)[None], kernels, None, 1, pads, dilations, len(kernels)).view_as(x)
    parts = inputs if case.op_type == "FFT" else inputs[1:]
    z = torch.complex(parts[0], parts[1]) if len(parts) == 2 else parts[0]
    dims, sides = list(range(-given["rank"], 0)), [*x.shape[-given["rank"] : -1], given.get("length", x.shape[-1])]
    forward, inverse = (torch.fft.rfftn, torch.fft.irfftn) if given["onesided"] else (torch.fft.fftn, torch.fft.ifftn)
    power = round(-2 * math.log(given["scale"]) / math.log(max(math.prod(sides), 2)))
    if case.op_type == "SpectralFilter":
        return lambda: inverse(forward(x, sides, dims) * z, sides, dims)
    if given["inverse"]:
        return lambda: inverse(z, sides, dims, ("forward", "ortho", "backward")[power])
    return lambda: forward(z, sides, dims, ("backward", "ortho", "forward")[power])


def ours(library: Library, case: Case, inputs: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
    op = Operator(library, case)
    op.prepare(inputs[0].dtype == torch.float16)
    outputs = [inputs[0].new_empty(sides) for sides in op.output_shapes]
    workspace = torch.empty(op.workspace_bytes, dtype=torch.uint8, device="cuda")

    def run() -> list[Tensor]:
        addresses = [one.data_ptr() for one in inputs], [one.data_ptr() for one in outputs]
        op.enqueue(*addresses, workspace.data_ptr(), torch.cuda.current_stream().cuda_stream)
        return outputs

    return run


def compare(case: Case, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Against PyTorch on the CPU, in float64: cuFFT leaves a spectrum that is not Hermitian undefined."""
    wanted = in_pytorch(case, [one.cpu().double() for one in inputs])()
    expected = torch.stack([wanted.real, wanted.imag] if wanted.is_complex() else [wanted])
    error = (torch.stack(list(outputs)).cpu() - expected).abs().max() / expected.abs().max()
    if not error <= TOLERANCES[inputs[0].dtype]:
        sys.exit(f"{case} in {inputs[0].dtype} is off by {error:.2g}.")


def on_device(case: Case, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [torch.from_numpy(array).to("cuda", dtype) for array in case.inputs()]


def check_results(library: Library) -> None:
    for case in CASES + LONG:
        for dtype in TOLERANCES:
            inputs = on_device(case, dtype)
            compare(case, inputs, ours(library, case, inputs)())


def check_replay(library: Library) -> None:
    """The backend's pinned buffers, stream and graph around each path: shared memory, cuFFT, and convolution."""
    cufft = next(
        case
        for case in CASES
        if case.op_type == "SpectralFilter" and case.shapes[0][-1] == 13 and case.attributes["onesided"]
    )
    for case in (NETWORK_SHAPES["dpuformer edge, FMS"], cufft, NETWORK_SHAPES["pcfnet edge, DRF"]):
        op, (x, second) = Operator(library, case), on_device(case)
        op.prepare(half=False)
        workspace = torch.empty(op.workspace_bytes, dtype=torch.uint8, device="cuda")
        torch.cuda.synchronize()

        def enqueue(source: int, result: int, stream: int) -> None:
            op.enqueue([source, second.data_ptr()], [result], workspace.data_ptr(), stream)  # noqa: B023

        replay = Replay(case.shapes[0], op.output_shapes[0], enqueue)
        batches = [x.cpu(), x.cpu().flip(-1)]
        for batch, result in zip(batches, [replay(batch.numpy()) for batch in batches], strict=True):
            compare(case, [batch, second], [torch.from_numpy(result)])


def microseconds(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Each call's median under CUDA-graph replay, taking turns."""
    graphs = [torch.cuda.CUDAGraph() for _ in calls]
    for call, graph in zip(calls, graphs, strict=True):
        call()
        with torch.cuda.graph(graph):
            for _ in range(REPEATS):
                call()

    def once(graph: torch.cuda.CUDAGraph) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / REPEATS

    return np.median([[once(graph) for graph in graphs] for _ in range(40)], 0).tolist()


def time_operators(library: Library) -> None:
    torch.backends.cudnn.benchmark = True
    print("\n| Use | Operator | edgesod, µs | PyTorch, µs | Speed-up | Target |\n|---|---|--:|--:|--:|---|")
    for use, case in NETWORK_SHAPES.items():
        run = ours(library, case, inputs := on_device(case))
        own, stock = microseconds([run, in_pytorch(case, inputs)])
        compare(case, inputs, run())
        met = "met" if stock / own >= TARGETS[case.op_type] else "MISSED"
        print(f"| {use} | {case.op_type} | {own:.1f} | {stock:.1f} | {stock / own:.2f} | {met} |", flush=True)


def main() -> None:
    gpu = describe_gpu()
    print(f"{gpu['name']}, compute capability {gpu['capability']}, torch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        run_cmake(
            Path(scratch),
            f"CMAKE_CUDA_ARCHITECTURES={gpu['capability'].replace('.', '')}",
            "CMAKE_CUDA_FLAGS=-lineinfo",
        )
        library = Library(path := Path(scratch, KERNELS))
        check_results(library)
        check_replay(library)
        print(f"{len(CASES + LONG)} cases match PyTorch in FP32 and FP16, and graph replay works.", flush=True)
        time_operators(library)
        for tool in ("memcheck", "racecheck", "synccheck"):
            sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=edgesod"]
            subprocess.run(
                ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *sanitizer, sys.executable, __file__, path], check=True
            )


if __name__ == "__main__":
    if sys.argv[1:]:  # under a sanitizer
        check_results(Library(sys.argv[1]))
    else:
        main()
