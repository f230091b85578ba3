"""`edgesod doctor`: what this machine can do, and the command that fixes what it cannot."""

import os
import platform
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from edgesod.errors import InputError
from edgesod.runtime import jetson
from edgesod.runtime.cuda import describe_gpu
from edgesod.runtime.plugins import find_nvcc, library_path
from edgesod.runtime.tensorrt_backend import import_tensorrt

#: JetPack 6.1, the first with TensorRT 10.3. Any later release is welcome.
OLDEST_RELEASE = (36, 4)

Check = dict[str, Any]


def _check(name: str, found: object, fix: str, ok: bool | None = None) -> Check:
    ok = bool(found) if ok is None else ok
    return {"name": name, "ok": ok, "found": str(found) if found else None, "fix": None if ok else fix}


def _system() -> list[Check]:
    if (release := jetson.release()) is None:
        return [_check("board", f"{platform.system()} on {platform.machine()}, not a Jetson", "")]
    version = "{}, Jetson Linux {}.{}".format(jetson.jetpack() or "no nvidia-jetpack package", *release)
    return [
        _check("board", jetson.board() or "a Jetson", ""),
        _check("JetPack", version, "Flash JetPack 6.1 or later.", release >= OLDEST_RELEASE),
        _check("tegrastats", shutil.which("tegrastats"), "sudo apt install nvidia-l4t-tools"),
    ]


def _tensorrt() -> Check:
    try:
        return _check("TensorRT", import_tensorrt().__version__, "")
    except InputError as error:
        if find_spec("tensorrt"):
            return _check("TensorRT", None, str(error.__cause__ or error))
    if hidden := sorted(jetson.ROOT.glob("usr/lib/python3*/dist-packages/tensorrt")):
        fix = (
            "This Python cannot see it. Run deploy/install.sh, or: /usr/bin/python3 -m venv --system-site-packages DIR"
        )
        return _check("TensorRT", hidden[0], fix, ok=False)
    return _check("TensorRT", None, "sudo apt install nvidia-jetpack" if jetson.release() else "pip install tensorrt")


def _headers() -> Path | None:
    roots = [Path(root) for root in [os.environ.get("TENSORRT_ROOT")] if root] + [jetson.ROOT / "usr"]
    patterns = "include/NvInferRuntime.h", "include/*/NvInferRuntime.h"
    return next((found.parent for root in roots for pattern in patterns for found in root.glob(pattern)), None)


def doctor() -> dict[str, Any]:
    """`checks` has each part's name, whether it is ok, what was found and the fix. `can` says which commands work."""
    tensorrt, library = _tensorrt(), None
    try:
        gpu = describe_gpu()
        cuda = _check("GPU", "{name}, compute capability {capability}".format(**gpu), "")
        library = library_path(tensorrt["found"], gpu["capability"]) if tensorrt["ok"] else None
    except InputError as error:
        missing = isinstance(error.__cause__, ImportError)
        advice = (
            "sudo usermod -aG video,render $USER, then log in again" if jetson.release() else "Install NVIDIA's driver."
        )
        cuda = _check("GPU", None, "Run deploy/install.sh, or: pip install cuda-bindings" if missing else advice)
    toolkit = "sudo apt install nvidia-jetpack" if jetson.release() else "Install the CUDA toolkit, or set CUDACXX."
    tools = [
        _check("CUDA compiler", find_nvcc(), toolkit),
        _check("CMake", shutil.which("cmake"), "sudo apt install cmake"),
        _check("TensorRT headers", _headers(), "sudo apt install libnvinfer-dev, or set TENSORRT_ROOT."),
    ]
    plugins = _check("plugins", library, "edgesod build BUNDLE", library is not None and library.exists())
    engines = tensorrt["ok"] and cuda["ok"]
    can = {
        "train and export": all(map(find_spec, ("torch", "timm", "onnxscript"))),
        "run on the CPU": find_spec("onnxruntime") is not None,
        "build and run engines": engines,
        "use the plugins": engines and (plugins["ok"] or all(tool["ok"] for tool in tools)),
    }
    return {"checks": [*_system(), tensorrt, cuda, *tools, plugins], "can": can}
