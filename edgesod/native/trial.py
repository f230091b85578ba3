"""Machine code for this CPU, if it gives ONNX Runtime's maps and is no slower."""

from functools import partial

import numpy as np
import onnx_ir as ir

from edgesod.data.generated import Scene
from edgesod.data.images import Floats
from edgesod.data.preprocess import Preprocessing
from edgesod.evaluate.timing import time_calls
from edgesod.graph import serialise
from edgesod.native import values
from edgesod.native.compile import compile_graph
from edgesod.native.expressions import UnsupportedError
from edgesod.progress import log
from edgesod.runtime.executable import Executable, this_cpu
from edgesod.runtime.native_backend import NativeBackend
from edgesod.runtime.onnx_backend import Backend, OnnxBackend
from edgesod.runtime.predictor import input_batch
from edgesod.runtime.prepared import signing_key

#: The mean difference in probability. In INT8, a float sum in another order rounds some integers the other way.
FLOAT_TOLERANCE, INTEGER_TOLERANCE = 1e-4, 3e-3
#: Some networks amplify that. So in INT8 it may also be as large as noise this faint in the image makes it.
JITTER = 1e-5
#: So that two routes of about one speed do not take turns from export to export.
SLOWER = 1.2


def try_machine_code(plain: ir.Model, rival: Backend, preprocessing: Preprocessing) -> Executable | str:
    """The code, or the reason to do without. `rival` runs the CPU's other graph on one thread."""
    if (cpu := this_cpu()) is None:
        return "machine code needs Linux on x86-64 with AVX2"
    try:
        signing_key(create=True)
    except OSError as error:
        return f"machine code cannot be signed ({error.strerror or error})"
    rounds = values.rounds(plain)
    log.info(f"Compiling the {'INT8' if rounds else 'float'} graph for this CPU ({cpu.name}).")
    try:
        backend = NativeBackend(code := compile_graph(plain, cpu), 1)
    except UnsupportedError as error:
        return f"there is no machine code for {error}"
    images, size = [Scene(0).read()[0], Scene(1).read()[0], np.full((8, 8, 3), 90, np.uint8)], backend.input_shape[0]
    batches = [input_batch(images[first:], preprocessing, size) for first in range(0, len(images), size)]
    reference = OnnxBackend(serialise(plain))
    expected = list(map(reference, batches))

    def distance_of(run: Backend, noise: Floats | float = 0.0) -> float:
        return float(np.max([np.abs(run(x + noise) - y).mean() for x, y in zip(batches, expected, strict=True)]))

    distance, noise = distance_of(backend), JITTER * np.random.default_rng(0).standard_normal(batches[0].shape, "f4")
    close = distance <= (INTEGER_TOLERANCE if rounds else FLOAT_TOLERANCE)
    if not close and not (rounds and distance <= distance_of(reference, noise)):
        return f"the machine code's maps differ from ONNX Runtime's by {distance:.2g}"
    times = time_calls({"own": partial(backend, batches[0]), "rival": partial(rival, batches[0])}, 0.05)
    return "the machine code is slower here" if times["own"]["p50_ms"] > SLOWER * times["rival"]["p50_ms"] else code
