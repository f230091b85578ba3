"""Resizing as a matrix for each axis."""

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray

from edgesod.graph import constant, shape


def enlarges_bilinearly(node: ir.Node) -> bool:
    """Whether the node makes a map's planes larger, by a rule that `interpolation` knows."""
    if node.op_type != "Resize" or len(before := shape(node.inputs[0])) != 4:
        return False
    after, scales = shape(node.outputs[0]), constant(node.inputs[2])
    return (
        node.attributes.get_string("mode") == "linear"
        and _rule(node) in ("half_pixel", "pytorch_half_pixel", "align_corners")
        and after[:2] == before[:2]
        and all(old < new for old, new in zip(before[2:], after[2:], strict=True))
        and (scales is None or not (scales % 1).any())
    )


def _rule(resize: ir.Node) -> str:
    return resize.attributes.get_string("coordinate_transformation_mode", "half_pixel")


def aligns_corners(resize: ir.Node) -> bool:
    return _rule(resize) == "align_corners"


def whole_factors(node: ir.Node | None) -> tuple[int, int] | None:
    """For a bilinear enlargement whose weights repeat from pixel to pixel, its factor on each axis."""
    if node is None or not enlarges_bilinearly(node) or aligns_corners(node):
        return None
    rows, columns = (divmod(shape(node.outputs[0])[axis], shape(node.inputs[0])[axis]) for axis in (2, 3))
    return None if rows[1] or columns[1] else (rows[0], columns[0])


def interpolation(before: int, after: int, corners: bool = False) -> NDArray[np.float64]:
    """`after`×`before`: each new pixel's share of each old one."""
    new = np.arange(after)
    at = new * (before - 1) / (after - 1) if corners else (new + 0.5) * before / after - 0.5
    return np.asarray(np.maximum(1 - np.abs(at.clip(0, before - 1)[:, None] - np.arange(before)), 0))


def cubic_interpolation(resize: ir.Node, axis: int) -> NDArray[np.float64]:
    """The same for a bicubic node, which came from PyTorch: what that makes of an identity matrix."""
    before, after, scales = shape(resize.inputs[0])[axis], shape(resize.outputs[0])[axis], constant(resize.inputs[2])
    eye, scale = torch.eye(before, dtype=torch.float64)[None, None], None if scales is None else scales[axis - 4].item()
    return np.asarray(torch.ops.aten.upsample_bicubic2d(eye, [after, before], aligns_corners(resize), scale)[0, 0])
