"""Which of the CPU's two graphs runs on this machine."""

from collections.abc import Sequence
from dataclasses import replace

from edgesod.data.preprocess import Preprocessing
from edgesod.graph import serialise
from edgesod.native.trial import try_machine_code
from edgesod.quantize.scales import Calibration
from edgesod.runtime.executable import describe_route
from edgesod.runtime.onnx_backend import Backend, OnnxBackend
from edgesod.steps.compile import Compiled
from edgesod.steps.targets import Lowered, lower


def float_twin(compiled: Compiled, lowered: Sequence[Lowered], preprocessing: Preprocessing, precision: str) -> Backend:
    """What an FP32 bundle would run on here, to time another precision against."""
    code = next((one.code for one in lowered if one.code), None)
    if code and precision == "int8":
        plain = lower(compiled.graph, "cpu", "fp32", Calibration({}, ""), plain=True)
        return choose_route(compiled.fp32, plain, preprocessing)[0].backend()
    return replace(compiled.fp32, code=code).backend()  # FP16 only stores its weights in fewer bits


def choose_route(tuned: Lowered, plain: Lowered, preprocessing: Preprocessing) -> list[Lowered]:
    """Both, with the one that runs here first."""
    code = try_machine_code(plain.judged, OnnxBackend(serialise(tuned.judged), 1), preprocessing)
    tuned, plain = (replace(one, facts=one.facts | {"route": describe_route(code)}) for one in (tuned, plain))
    return [tuned, plain] if isinstance(code, str) else [replace(plain, code=code), tuned]
