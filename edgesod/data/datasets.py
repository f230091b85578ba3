"""Finding images and masks in the folder layouts of this field, and splitting them."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from edgesod.data.images import Mask, Pixels, list_images, read_mask, read_rgb
from edgesod.errors import InputError, some
from edgesod.files import PathLike, sha256

IMAGE_WORDS = {"image", "images", "img", "imgs"}
MASK_WORDS = {"label", "labels", "gt", "mask", "masks"}
SPLIT_WORDS = {"train": "train", "trainset": "train", "training": "train", "test": "test", "testset": "test"}
VALIDATION_SHARE = 0.1


@dataclass(frozen=True)
class Sample:
    image: Path
    mask: Path | None = None

    def read(self) -> tuple[Pixels, Mask | None]:
        rgb = read_rgb(self.image)
        if self.mask is None:
            return rgb, None
        mask = read_mask(self.mask)
        if mask.shape != rgb.shape[:2]:
            raise InputError(
                f"{self.image} is {rgb.shape[1]}x{rgb.shape[0]} pixels, "
                f"but its mask {self.mask} is {mask.shape[1]}x{mask.shape[0]}."
            )
        return rgb, mask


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


def open_dataset(folder: PathLike) -> Dataset:
    root = Path(folder)
    loose = list_images(root)
    splits = _find_splits(root) or {"train": [Sample(path) for path in loose]}
    train, test = splits.get("train", []), splits.get("test", [])
    if not train and not test:
        raise InputError(
            f"There are no images in {root}. Expected image files, or folders such as images/ and masks/, "
            "or train-images/ and train-labels/."
        )
    train = sorted(_without_copies(train, test), key=lambda sample: sha256(os.fsencode(sample.image.stem.casefold())))
    held = max(1, round(len(train) * VALIDATION_SHARE)) if len(train) > 1 else 0
    return Dataset(root.resolve().name, train[held:], train[:held], test)
