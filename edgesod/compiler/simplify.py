"""The exact passes that every target shares, in order. The result is the float graph that calibration measures."""

import math
from collections.abc import Callable, Iterator

import onnx_ir as ir

from edgesod.compiler.cancel_round_trips import cancel_round_trips
from edgesod.compiler.convolve_before_upsampling import convolve_before_upsampling
from edgesod.compiler.drop_dead_taps import drop_dead_taps
from edgesod.compiler.equalise_channels import equalise_channels
from edgesod.compiler.fold_chains import fold_chains
from edgesod.compiler.fold_constants import fold_constants
from edgesod.compiler.fold_normalisation import fold_normalisation
from edgesod.compiler.fold_upsampling import fold_upsampling
from edgesod.compiler.halve_real_spectra import halve_real_spectra
from edgesod.compiler.lower_dynamic_conv import lower_dynamic_conv
from edgesod.compiler.merge_duplicates import merge_duplicates
from edgesod.compiler.merge_parallel import merge_parallel
from edgesod.compiler.multiply_before_padding import multiply_before_padding
from edgesod.compiler.untranspose_convolutions import untranspose_convolutions
from edgesod.graph import macs, shape
from edgesod.ops import fft

PASSES: tuple[Callable[[ir.Model], None], ...] = (
    fold_constants,
    cancel_round_trips,
    equalise_channels,
    fold_normalisation,
    untranspose_convolutions,
    merge_duplicates,
    drop_dead_taps,
    merge_parallel,
    fold_chains,
    convolve_before_upsampling,
    fold_upsampling,
    multiply_before_padding,
    halve_real_spectra,
    lower_dynamic_conv,
)


def work(model: ir.Model) -> dict[str, int]:
    """Nodes, multiply-accumulates of convolutions and matrix products, and values that transforms give."""
    return {
        "nodes": len(model.graph),
        "macs": sum(macs(node) for node in model.graph if node.op_type in ("Conv", "ConvTranspose", "MatMul")),
        "fft_points": sum(math.prod(shape(node.outputs[0])) for node in model.graph if node.op_type == fft.OP_TYPE),
    }


def passes(model: ir.Model, keep_scales: bool = False) -> Iterator[str]:
    """Rewrite `model`, and give each pass's name when it is done. `keep_scales` is for ranges that were learned."""
    for rewrite in PASSES:
        if not (keep_scales and rewrite is equalise_channels):
            rewrite(model)
            yield rewrite.__name__


def simplify(model: ir.Model, keep_scales: bool = False) -> list[dict[str, object]]:
    """Rewrite `model`. Returns the work that is left after each pass."""
    return [{"pass": label, **work(model)} for label in passes(model, keep_scales)]
