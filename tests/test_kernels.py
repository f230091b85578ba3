"""The CUDA kernels without a GPU: they compile for the boards, and their source gives the right numbers on a CPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TESTS

import on_gpu
from binding import Operator
from cases import CASES, LONG, NETWORK_SHAPES, Case, dynamic_conv, fft, spectral_filter
from edgesod.ops import SPECIAL
from edgesod.runtime.plugins import KERNELS, run_cmake


@pytest.fixture(scope="module")
def host_results(tmp_path_factory):
    """With each block's steps run forwards, and backwards."""
    if not shutil.which("cmake"):
        pytest.skip("needs CMake and GCC 12")
    run_cmake(folder := tmp_path_factory.mktemp("host"), "EDGESOD_ON_HOST=ON", "EDGESOD_STRICT=ON")
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}.so"], text=True).strip()
        for name in ("libasan", "libstdc++")
    ]
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, TESTS.parent / "plugins/check/binding.py", folder / KERNELS]
    orders = {"forwards": {}, "backwards": {"EDGESOD_BACKWARDS": "1"}}
    runs = [subprocess.Popen([*command, folder / order], env=environment | extra) for order, extra in orders.items()]
    assert [run.wait() for run in runs] == [0, 0]
    return [np.load(folder / f"{order}.npz") for order in orders]


@pytest.mark.parametrize(("index", "case"), list(enumerate(CASES + LONG)), ids=str)
def test_a_kernel_equals_the_reference(host_results, index, case):
    expected = np.stack(SPECIAL[case.op_type].reference(*case.inputs(), **case.attributes))
    for dtype, tolerance in (("float32", 2e-6), ("float16", 5e-4)):  # FP16 rounds only the result
        forwards, backwards = (results[f"{index} {dtype}"] for results in host_results)
        assert forwards.shape == expected.shape
        assert np.abs(forwards - expected).max() <= tolerance * np.abs(expected).max()
        assert np.array_equal(forwards, backwards)


def test_the_gpu_checks_pytorch_forms_equal_the_reference():
    for case in CASES + LONG:
        arrays = SPECIAL[case.op_type].reference(*case.inputs(), **case.attributes)
        inputs, outputs = ([torch.from_numpy(one.copy()) for one in side] for side in (case.inputs(), arrays))
        on_gpu.compare(case, inputs, outputs)
    with pytest.raises(SystemExit, match="is off by"):
        on_gpu.compare(case, inputs, outputs[::-1])


def test_the_library_holds_code_for_every_board(kernel_library):
    content = Path(kernel_library._name).read_bytes()
    assert all(f"-arch sm_{arch} ".encode() in content for arch in (87, 90, 110))


def test_the_library_has_every_special_operator(kernel_library):
    declared = {case.op_type: {k: isinstance(v, float) for k, v in case.attributes.items()} for case in CASES}
    assert kernel_library.schemas() == declared
    assert declared.keys() == SPECIAL.keys()


@pytest.mark.parametrize("case", NETWORK_SHAPES.values(), ids=NETWORK_SHAPES)
def test_the_benchmarks_shapes_are_valid(kernel_library, case):
    assert Operator(kernel_library, case).output_shapes[0][-2] == case.shapes[0][-2]


def changed(case, shapes=None, **attributes):
    return Case(
        case.op_type, shapes or case.shapes, {k: v for k, v in (case.attributes | attributes).items() if v is not None}
    )


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("DFT", [(4,)], {}), "no operator DFT"),
        (changed(fft((4, 4)), scale=None), "scale is missing"),
        (changed(fft((4, 4)), scale=1), "scale must be 1 float"),
        (changed(fft((4, 4)), scale=np.inf), "finite"),
        (changed(fft((4, 4)), rank=3), "rank must be from 1 to 2"),
        (changed(fft((4, 4)), length=5), "does not fit the length"),
        (changed(fft((4, 4)), [(4,)]), "fewer axes"),
        (changed(fft((4, 4)), [(4, 4), (1, 4)]), "one shape"),
        (changed(fft((4, 4)), [(-1, 4, 4)]), "positive and known"),
        (changed(fft((4, 4)), [(2**40, 2**40, 4)]), "2\\^30"),
        (spectral_filter((2**15, 1, 4, 4), (1, 2**15)), "2\\^30"),
        (spectral_filter((2, 4, 4), (3,)), "do not broadcast"),
        (changed(spectral_filter((4, 4), ()), onesided=1), "size of the spectrum"),
        (dynamic_conv((1, 1, 4, 4), (2, 3)), "odd"),
        (dynamic_conv((1, 1, 4, 4), dilations=(0, 1)), "dilations must be from 1"),
        (changed(dynamic_conv((2, 1, 4, 4)), [(2, 1, 4, 4), (1, 1, 3, 3)]), "its own kernel"),
    ],
)
def test_the_interface_refuses_what_does_not_fit(kernel_library, case, message):
    with pytest.raises(ValueError, match=message):
        Operator(kernel_library, case)


def test_an_operator_that_is_not_prepared_does_not_launch(kernel_library):
    with pytest.raises(ValueError, match="not prepared"):
        Operator(kernel_library, fft((4, 4))).enqueue([0], [0, 0], 0)
