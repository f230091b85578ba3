"""Finding images and masks in the folder layouts of this field, and splitting them."""

import filecmp
import math
import os
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, product
from pathlib import Path

from edgesod.data.images import Mask, Pixels, list_images, read_mask
from edgesod.data.sources import EVERYTHING, Patch, Reading, Source, open_source
from edgesod.data.tiles import TILE, Tiling, as_seen, is_large
from edgesod.errors import InputError, some
from edgesod.files import PathLike, sha256

IMAGE_WORDS = {"image", "images", "img", "imgs"}
MASK_WORDS = {"label", "labels", "gt", "mask", "masks"}
SPLIT_WORDS = {"train": "train", "trainset": "train", "training": "train", "test": "test", "testset": "test"}
VALIDATION_SHARE = 0.1


@lru_cache(maxsize=1)
def _held_open(image: Path, mask: Path | None, reading: Reading, *_version: object) -> tuple[Source, Mask | None]:
    """The tiles of an image are read one after the other, so it is decoded once."""
    return open_source(image, reading), None if mask is None else read_mask(mask)


@dataclass(frozen=True)
class Sample:
    image: Path
    mask: Path | None = None
    reading: Reading = Reading()
    #: The top and left of one tile of a large image.
    corner: tuple[int, int] | None = None

    def _open(self) -> tuple[Source, Mask | None]:
        changed = [path.stat().st_mtime_ns for path in (self.image, self.mask) if path and path.exists()]
        opener = _held_open.__wrapped__ if self.corner is None else _held_open
        source, mask = opener(self.image, self.mask, self.reading, os.getpid(), *changed)
        source.read((slice(1), slice(1)))  # a picture's shape is sure only once it is decoded
        if mask is not None and mask.shape != source.shape:
            (height, width), (rows, columns) = source.shape, mask.shape
            raise InputError(f"{self.image} is {width}x{height}, but its mask {self.mask} is {columns}x{rows}.")
        return source, mask

    def patch(self) -> tuple[Patch, Mask | None]:
        source, mask = self._open()
        if self.corner is None:
            with closing(source):
                return source.read(EVERYTHING), mask
        rows, columns = (
            slice(start, min(start + TILE, side)) for start, side in zip(self.corner, source.shape, strict=True)
        )
        return source.read((rows, columns)), None if mask is None else mask[rows, columns]

    def read(self) -> tuple[Pixels, Mask | None]:
        """The image as the network gets it, and its mask."""
        patch, mask = self.patch()
        return as_seen(*patch), mask

    def tiles(self, limit: int | None) -> list["Sample"]:
        """Itself if it takes one pass; else up to `limit` of its tiles that hold data, in a fixed shuffle."""
        with closing(open_source(self.image, self.reading)) as source:
            if not is_large(source.shape):
                return [self]
            scene = source.place is not None
            if not scene:
                source.read((slice(1), slice(1)))
            corners = list(product(*(Tiling(overlap=0).starts(side, TILE) for side in source.shape)))
        random.Random(0).shuffle(corners)
        tiles = (replace(self, corner=(top, left)) for top, left in corners)
        with_data = (one for one in tiles if not scene or (valid := one.patch()[0][1]) is None or valid.any())
        return list(islice(with_data, limit))


@dataclass(frozen=True)
class Dataset:
    """`validation` is a fixed tenth of the folder's training split, and `train` the rest, in a fixed random order."""

    name: str
    train: list[Sample]
    validation: list[Sample]
    test: list[Sample]

    def split(self, name: str | None = None) -> list[Sample]:
        """The named split; by default the test split, or everything if there is none."""
        everything = [*self.train, *self.validation, *self.test]
        splits = {"train": self.train, "validation": self.validation, "test": self.test, None: self.test or everything}
        if not splits.get(name):
            raise InputError(f"{self.name} has no {name} split.")
        return splits[name]

    def tiled(self, enough: int | None = None) -> "Dataset":
        """With large images cut into tiles. Each gives its share of `enough` for its split, or all of them."""

        def cut(samples: list[Sample]) -> list[Sample]:
            share = enough and math.ceil(enough / max(len(samples), 1))
            return [tile for sample in samples for tile in sample.tiles(share)]

        return Dataset(self.name, cut(self.train), cut(self.validation), cut(self.test))


def by_stem(paths: Sequence[Path]) -> dict[str, Path]:
    """Files by their name without suffix or letter case. Two files that share one are refused."""
    found: dict[str, Path] = {}
    for path in paths:
        if (other := found.setdefault(path.stem.casefold(), path)) != path:
            raise InputError(f"{other} and {path} have the same stem. Rename one.")
    return found


def pair_by_stem(folder: Path, partners: Path, partner_kind: str) -> list[tuple[Path, Path]]:
    """Each image in `folder`, with the file of the same stem in `partners`."""
    firsts, seconds = by_stem(list_images(folder)), by_stem(list_images(partners))
    if not firsts:
        raise InputError(f"There are no images in {folder}.")
    if missing := [path.name for stem, path in firsts.items() if stem not in seconds]:
        raise InputError(f"{partners} has no {partner_kind} for {some(missing)}.")
    return [(path, seconds[stem]) for stem, path in firsts.items()]


def _folders(root: Path) -> Iterator[Path]:
    for child in sorted(root.iterdir()):
        if child.is_dir() and not child.name.startswith("."):
            yield child
            yield from sorted(path for path in child.iterdir() if path.is_dir())


def _find_splits(root: Path) -> dict[str, list[Sample]]:
    """Layouts differ only in how they spell and nest two words, a split and a role, so read the words."""
    roles: dict[str, dict[str, Path]] = defaultdict(dict)
    for folder in _folders(root):
        words = set(re.split(r"[-_ /]+", folder.relative_to(root).as_posix().lower()))
        splits = {SPLIT_WORDS[word] for word in words & SPLIT_WORDS.keys()}
        rest = words - SPLIT_WORDS.keys()
        if len(splits) > 1 or not (rest <= IMAGE_WORDS or rest <= MASK_WORDS) or not list_images(folder):
            continue
        split, role = min(splits, default="train"), "images" if rest <= IMAGE_WORDS else "masks"
        if (other := roles[split].setdefault(role, folder)) != folder:
            raise InputError(f"Both {other} and {folder} look like the {split} {role}. Move one away.")
    found = {}
    for split, pair in roles.items():
        if "images" not in pair:
            raise InputError(f"{pair['masks']} holds masks, but there is no folder of images beside it.")
        if "masks" in pair:
            found[split] = [Sample(*paths) for paths in pair_by_stem(pair["images"], pair["masks"], "mask")]
        else:
            found[split] = [Sample(path) for path in list_images(pair["images"])]
    return found


def _without_copies(samples: list[Sample], others: list[Sample]) -> list[Sample]:
    """Drop images that are byte for byte among `others`. EORSSD has one training image in its test split."""
    by_size = defaultdict(list)
    for other in others:
        by_size[other.image.stat().st_size].append(other.image)
    return [
        sample
        for sample in samples
        if not any(filecmp.cmp(sample.image, twin, shallow=False) for twin in by_size[sample.image.stat().st_size])
    ]


def open_dataset(folder: PathLike, reading: Reading = Reading()) -> Dataset:
    root = Path(folder)
    loose = list_images(root)
    splits = _find_splits(root) or {"train": [Sample(path) for path in loose]}
    train, test = ([replace(one, reading=reading) for one in splits.get(name, [])] for name in ("train", "test"))
    if not train and not test:
        raise InputError(
            f"There are no images in {root}. Expected image files, or folders such as images/ and masks/, "
            "or train-images/ and train-labels/."
        )
    train = sorted(_without_copies(train, test), key=lambda sample: sha256(os.fsencode(sample.image.stem.casefold())))
    held = max(1, round(len(train) * VALIDATION_SHARE)) if len(train) > 1 else 0
    return Dataset(root.resolve().name, train[held:], train[:held], test)


def identify(samples: Sequence[object]) -> str:
    """The same for the same images and masks, in any order and wherever they lie."""

    def trace(one: object) -> object:
        if not isinstance(one, Sample):
            return one
        return one.corner, [(path.stem.casefold(), path.stat().st_size) for path in (one.image, one.mask) if path]

    return sha256(ascii(sorted(ascii(trace(one)) for one in samples)).encode())[:12]
