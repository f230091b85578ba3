"""Labelled images for training: all are checked before the first step, and as many as fit stay decoded."""

from edgesod.data.datasets import Sample
from edgesod.data.images import Mask, Pixels
from edgesod.errors import InputError
from edgesod.progress import track

CACHE_BYTES = 2 << 30


class Pairs:
    def __init__(self, samples: list[Sample]) -> None:
        self._samples = samples
        self._decoded: dict[int, tuple[Pixels, Mask]] = {}
        total = 0
        for index in track(range(len(samples)), "reading"):
            rgb, mask = self[index]
            total += rgb.nbytes + mask.nbytes
            if total <= CACHE_BYTES:
                self._decoded[index] = rgb, mask

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[Pixels, Mask]:
        if index in self._decoded:
            return self._decoded[index]
        sample = self._samples[index]
        rgb, mask = sample.read()
        if mask is None:
            raise InputError(f"Training needs a mask for {sample.image}. Put images and masks in images/ and masks/.")
        return rgb, mask
