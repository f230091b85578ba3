"""Minutes each, and gigabytes of disk: `make test-slow`."""

import json
import subprocess
import sys

import onnx_ir as ir
import pytest
from helpers import TESTS, lint_tensorrt

pytestmark = pytest.mark.slow


def export(python, folder, *arguments):
    command = [python, "-m", "edgesod", "export", "--model", "pcfnet", "--json", *arguments]
    return json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_the_paper_size_exports(precision, tmp_path):
    result = export(sys.executable, tmp_path, "--size", "paper", "--untrained", "--precision", precision)
    assert result["verdict"] == "untrained"
    assert result["float_match"]["error"] <= 1e-3
    integer = lint_tensorrt(ir.load(tmp_path / result["bundle"] / "tensorrt.onnx"))
    assert (len(integer) > 100) == (precision == "int8")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_plain_install_runs_the_main_job(source, tmp_path):
    requirement = f"git+{TESTS.parent.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, TESTS.parent], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    python = tmp_path / "env/bin/python"
    subprocess.run([python, "-m", "pip", "install", "-q", requirement], check=True)
    assert export(python, tmp_path, "--precision", "int8")["verdict"] == "within"
