"""Labelled images for training: all are checked before the first step, and as many as fit stay decoded."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from edgesod.data.datasets import Sample
from edgesod.data.images import Floats, Mask, Pixels
from edgesod.data.preprocess import Preprocessing, resize
from edgesod.errors import InputError
from edgesod.progress import track
from edgesod.training.augment import augment
from edgesod.training.processes import Group
from edgesod.training.recipes import Recipe

CACHE_BYTES = 2 << 30

#: Epoch, place in the epoch, and index of the image.
Draw = tuple[int, int, int]


def read_labelled(sample: Sample) -> tuple[Pixels, Mask]:
    rgb, mask = sample.read()
    if mask is None:
        raise InputError(f"Training needs a mask for {sample.image}. Put images and masks in images/ and masks/.")
    return rgb, mask


class Pairs(Dataset[tuple[Floats, Floats]]):
    """Each draw is seeded on its own, so it is the same in any worker or process, and after a resume."""

    def __init__(self, samples: list[Sample], preprocessing: Preprocessing, recipe: Recipe) -> None:
        self.samples, self.preprocessing, self.recipe = samples, preprocessing, recipe
        self._decoded: dict[int, tuple[Pixels, Pixels]] = {}
        total = 0
        for index in track(range(len(samples)), "reading"):
            pair = self._read(index)
            if (total := total + pair[0].nbytes + pair[1].nbytes) <= CACHE_BYTES:
                self._decoded[index] = pair

    def _read(self, index: int) -> tuple[Pixels, Pixels]:
        """Halved as often as the closest zoom would halve it."""
        rgb, mask = read_labelled(self.samples[index])
        height, width = (
            side >> max(0, math.floor(math.log2(side / (target * self.recipe.zoom[1]))))
            for side, target in zip(mask.shape, self.preprocessing.size, strict=True)
        )
        return resize(rgb, height, width), resize(mask.view(np.uint8) * np.uint8(255), height, width)

    def __getitem__(self, draw: Draw) -> tuple[Floats, Floats]:
        rgb, mask = self._decoded.get(draw[2]) or self._read(draw[2])
        rng = np.random.default_rng([self.recipe.seed, *draw])
        return augment(rgb, mask, self.preprocessing, self.recipe, rng, draw[0])


class Batches:
    """This process's share of each batch. All batches have one size; the last is filled from the epoch's start."""

    def __init__(self, pairs: Pairs, group: Group, workers: int) -> None:
        self._count, self._seed, self._group = len(pairs.samples), pairs.recipe.seed, group
        self._passes = pairs.recipe.passes
        if pairs.recipe.batch % group.size or pairs.recipe.batch < 2 * group.size:
            raise InputError(
                f"A batch of {pairs.recipe.batch} does not give {group.size} processes equal shares of at least two "
                f"images. Pass --batch {max(2, math.ceil(pairs.recipe.batch / group.size)) * group.size}."
            )
        self._share = min(pairs.recipe.batch // group.size, max(2, math.ceil(self._count / group.size)))
        self._draws: list[list[Draw]] = []
        self._loader = DataLoader(
            pairs,
            batch_sampler=self._draws,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=group.device.type == "cuda",
            generator=torch.Generator(),  # else starting the workers would draw from the network's generator
        )

    def __len__(self) -> int:
        return math.ceil(self._passes * self._count / (self._share * self._group.size))

    def of_epoch(self, epoch: int) -> Iterator[list[Tensor]]:
        rng = np.random.default_rng([self._seed, epoch])
        order = np.concatenate([rng.permutation(self._count) for _ in range(self._passes)])
        places = np.arange(len(self) * self._group.size * self._share).reshape(len(self), self._group.size, -1)
        own = places[:, self._group.rank].tolist()
        self._draws[:] = [[(epoch, place, int(order[place % len(order)])) for place in batch] for batch in own]
        for batch in self._loader:
            yield [one.to(self._group.device, memory_format=torch.channels_last, non_blocking=True) for one in batch]
