import os
from pathlib import Path

import pytest
import tiny
import torch
from helpers import Function, write_scenes

import edgesod
from binding import Library
from edgesod.runtime.plugins import KERNELS, find_nvcc, run_cmake


def pytest_collection_modifyitems(items):
    """The longest files come first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.stem not in ("test_shipped", "test_rewrites", "test_training"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def public_data():
    if not (folder := os.environ.get("EDGESOD_TEST_DATA")):
        pytest.skip("EDGESOD_TEST_DATA does not name a folder with EORSSD/ and published-maps/")
    return Path(folder)


@pytest.fixture(scope="session")
def reference():
    if not (folder := os.environ.get("EDGESOD_TEST_REFERENCE")):
        pytest.skip("EDGESOD_TEST_REFERENCE does not name a folder with the released networks' reference outputs")
    return Path(folder)


@pytest.fixture(scope="session")
def kernel_library(tmp_path_factory):
    """Built by nvcc for every board, with warnings as errors."""
    if not find_nvcc():
        pytest.skip("needs CMake and the CUDA compiler")
    run_cmake(folder := tmp_path_factory.mktemp("kernels"), "EDGESOD_STRICT=ON")
    return Library(folder / KERNELS)


@pytest.fixture(scope="session")
def tiny_registered():
    with pytest.MonkeyPatch.context() as patch:
        tiny.register(patch.setattr, patch.setitem)
        yield


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "harbours"
    write_scenes(root / "train-images", root / "train-labels", range(100, 140))
    write_scenes(root / "test-images", root / "test-labels", range(200, 232))
    return root


@pytest.fixture(scope="session")
def tiny_weights(tiny_registered, dataset, tmp_path_factory):
    return Path(edgesod.train("tiny", data=dataset, out=tmp_path_factory.mktemp("run"))["checkpoint"])


@pytest.fixture(scope="session")
def tiny_bundle(tiny_weights, dataset, tmp_path_factory):
    return edgesod.export(weights=tiny_weights, data=dataset, out=tmp_path_factory.mktemp("bundle"), max_drop=0.05)


@pytest.fixture(scope="session")
def red_bundle(tmp_path_factory):
    """Its map is the image's red channel, so every result is known in advance."""
    net, out = Function(lambda x: x[:, :1]), tmp_path_factory.mktemp("red")
    return edgesod.export(net, "fp32", input_size=64, mean=[0], std=[1], probabilities=True, target="cpu", out=out).path
