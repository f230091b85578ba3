"""The weights and inputs that the reference outputs were computed from: a hash of each key and index."""

import csv
import math
import zlib

import numpy as np
import torch


def uniform(key, shape):
    z = np.arange(math.prod(shape), dtype=np.uint64) + np.uint64(
        ((zlib.crc32(key.encode()) << 32) + 0x9E3779B97F4A7C15) % 2**64
    )
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy((z >> np.uint64(40)) / 2**23 - 1).reshape(shape)


def entry(key, shape, gain):
    u = uniform(key, shape)
    for endings, centre, spread in (
        ("num_batches_tracked", 0, 0),
        ("temperature", 4, 2),
        ("delta", 0.5, 0.25),
        ("ffn.norm.running_var", 1000, 250),
        ("running_var", 1, 0.25),
        (("bias", "running_mean"), 0, 0.1),
    ):
        if key.endswith(endings):
            return centre + spread * u
    if len(shape) == 1:
        return 0.25 + 0.1 * u if shape == (1,) else 1 + 0.25 * u
    return gain * u / math.sqrt(math.prod(shape[1:]))


def state_dict(folder, name):
    """In float64, under the released names."""
    with (folder / f"{name}.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    shapes = {row["key"]: tuple(int(side) for side in row["shape"].split("x") if side.isdecimal()) for row in rows}
    return {key: entry(key, shape, 2.2 if name == "dafnet" else 1.6) for key, shape in shapes.items()}
