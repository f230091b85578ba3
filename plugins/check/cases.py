"""The one table of cases that every form of the special operators is held to, and the networks' own shapes."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Sides = tuple[int, ...]


class Case(NamedTuple):
    op_type: str
    shapes: list[Sides]
    attributes: dict[str, Any]

    def __str__(self) -> str:
        shapes = " ".join("x".join(map(str, sides)) for sides in self.shapes)
        flags = " ".join(f"{key}={value}" for key, value in self.attributes.items() if key not in ("length", "scale"))
        return f"{self.op_type} {shapes} {flags}"

    def inputs(self) -> list[NDArray[np.float32]]:
        """Values that FP16 holds exactly, so that one expected result serves both types."""
        rng = np.random.default_rng(0)
        return [rng.standard_normal(sides).astype(np.float16).astype(np.float32) for sides in self.shapes]


def fft(sides: Sides, rank: int = 2, inverse: int = 0, onesided: int = 0, parts: int = 1, power: float = 0.5) -> Case:
    """`sides` are the signal's. The scale is the number of points to the minus `power`."""
    stored = (*sides[:-1], sides[-1] // 2 + 1) if inverse and onesided else sides
    attributes = {"rank": rank, "inverse": inverse, "onesided": onesided, "length": sides[-1]}
    return Case("FFT", [stored] * parts, attributes | {"scale": float(np.prod(sides[-rank:])) ** -power})


def spectral_filter(sides: Sides, planes: Sides, rank: int = 2, onesided: int = 0, parts: int = 1) -> Case:
    """`planes` are the filter's leading sides."""
    spectrum = (*planes, *sides[-rank:-1], sides[-1] // 2 + 1 if onesided else sides[-1])
    scale = 1 / float(np.prod(sides[-rank:]))
    return Case("SpectralFilter", [sides, *[spectrum] * parts], {"rank": rank, "onesided": onesided, "scale": scale})


def dynamic_conv(sides: Sides, kernel: Sides = (3, 3), dilations: Sides = (1, 1)) -> Case:
    return Case("DynamicConv", [sides, (*sides[:2], *kernel)], {"dilations": list(dilations)})


def _small() -> Iterator[Case]:
    # 13 and 17 are no radix of the shared-memory kernel, so those planes go through cuFFT.
    for plane, rank, onesided in itertools.product(
        [(8, 8), (7, 9), (11, 22), (3, 1), (10, 13), (17, 6)], (1, 2), (0, 1)
    ):
        for inverse, parts in [(0, 1), (1, 2)] + ([] if onesided else [(0, 2), (1, 1)]):
            yield fft((2, 3, *plane), rank, inverse, onesided, parts)
        for parts, planes in ((1, (1, 3)), (2, (2, 1))):
            yield spectral_filter((2, 1, *plane), planes + (plane[0],) * (2 - rank), rank, onesided, parts)


CASES = [
    *_small(),
    *(fft((1, 12, 10), power=power) for power in (0, 1)),
    fft((131, 4, 6), parts=2),  # several planes to a block, and a last block that is not full
    spectral_filter((67, 2, 5, 4), (1, 2), onesided=1),
    spectral_filter((5, 6), (), parts=2),
    *(fft((1, side, side), inverse=side % 8 == 0, parts=2) for side in (44, 88, 112)),
    spectral_filter((1, 88, 88), (1,), onesided=1),
    spectral_filter((1, 112, 112), (2,)),
    fft((2, 486), rank=1),  # six stages, the most
    fft((1, 160, 144), onesided=1),  # too large for an Orin's shared memory
    dynamic_conv((1, 1, 6, 7)),
    dynamic_conv((3, 4, 6, 7), (3, 5), (2, 1)),
    dynamic_conv((2, 1, 2, 2), dilations=(3, 3)),
    dynamic_conv((2, 3, 19, 31), (7, 1), (1, 2)),
    dynamic_conv((5, 1, 56, 56)),
]
#: Too long for a DFT matrix, so only the kernels take it.
LONG = [fft((1, 7744), rank=1, inverse=1, parts=2)]

#: The largest use of each operator in each network and size, at batch 1.
NETWORK_SHAPES = {
    "pcfnet edge, PCE": spectral_filter((1, 8, 1, 28, 28), (1, 1, 6)),
    "pcfnet paper, PCE": spectral_filter((1, 32, 1, 112, 112), (1, 1, 6)),
    "pcfnet edge, DRF": dynamic_conv((1, 1, 28, 28)),
    "pcfnet paper, DRF": dynamic_conv((1, 1, 56, 56)),
    "udcnet edge, CDFFN": fft((1, 16, 64, 64), power=0),
    "udcnet paper, CDFFN": fft((1, 128, 88, 88), power=0),
    "udcnet paper, CDFFN at the top": fft((1, 128, 11, 11), power=0),
    "udcnet paper, FPSA": spectral_filter((1, 128, 88, 88), (1, 1, 88), rank=1, parts=2),
    "dpuformer edge, FMS": spectral_filter((1, 16, 64, 64), (1, 16), onesided=1),
    "dpuformer paper, FMS": spectral_filter((1, 128, 88, 88), (1, 128), onesided=1),
    "dpuformer paper, FMS in stage 3": spectral_filter((1, 320, 22, 22), (1, 320), onesided=1),
    "dpuformer paper, FMS gate": fft((2, 4, 88, 88), onesided=1),
}
