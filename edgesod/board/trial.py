"""Build, check and time one engine. It has a process of its own, which a faulty kernel or a crash takes with it."""

import sys
from pathlib import Path
from typing import Any

from edgesod.bundle import Bundle, open_bundle
from edgesod.errors import DeviceError, InputError
from edgesod.evaluate.reference import Reference
from edgesod.evaluate.timing import time_calls
from edgesod.files import write_json, write_whole
from edgesod.runtime.engines import GRAPHS, Host
from edgesod.runtime.plugins import build_library
from edgesod.runtime.predictor import Predictor, input_batch
from edgesod.runtime.tensorrt_backend import TensorRTBackend, build_engine, import_tensorrt, load_plugins

ENGINE, RESULT = "engine", "result.json"


def _try(bundle: Bundle, ops: str, folder: Path) -> dict[str, Any]:
    trt, host, reference = import_tensorrt(), Host.here(), Reference.read(bundle)
    if ops == "plugins":
        if not host.library.exists():
            build_library(host.tensorrt, host.capability)
        load_plugins(trt, host.library)
    cache = host.library.with_name("timing.cache")
    engine, timings = build_engine(trt, bundle.read(GRAPHS[ops]), cache.read_bytes() if cache.exists() else b"")
    write_whole(cache, timings)
    predictor = Predictor(TensorRTBackend(engine), bundle.preprocessing)
    result: dict[str, Any] = {"distance": reference.distance(predictor), "tolerance": reference.tolerance}
    if result["distance"] > reference.tolerance:
        why = "its maps are {distance:.4f} from the float network's, and the tolerance is {tolerance:.4f}"
        return result | {"rejected": why.format(**result)}
    batch = input_batch(list(reference.images), bundle.preprocessing, predictor.batch)
    (folder / ENGINE).write_bytes(engine)
    return result | {"rejected": None, "latency": time_calls({ops: lambda: predictor.backend(batch)}, seconds=1)[ops]}


def main(bundle: str, ops: str, folder: str) -> None:
    try:
        result = _try(open_bundle(bundle), ops, Path(folder))
    except (DeviceError, InputError) as error:
        result = {"rejected": str(error)}
    write_json(Path(folder, RESULT), result)


if __name__ == "__main__":
    main(*sys.argv[1:])
