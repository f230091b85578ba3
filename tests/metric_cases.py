"""Maps and masks at the metrics' corners."""

import numpy as np


def cases():
    rows, columns = np.indices((45, 62))
    disc = (rows - 17) ** 2 + (columns - 40) ** 2
    blob = (220 / (1 + (disc / 70) ** 2) + (rows * 7 + columns * 13) % 23).astype(np.uint8)
    return {
        "ordinary": (blob, ((rows - 19) ** 2 + (columns - 38) ** 2 < 80) | ((rows > 35) & (columns < 6))),
        "clean background": (np.where(disc < 150, blob, 0).astype(np.uint8), disc < 80),
        "empty mask": (blob, disc < 0),
        "full mask": (blob, disc >= 0),
        "single pixel": (blob, disc == 0),
        "blank map": (np.zeros_like(blob), disc < 80),
        "both empty": (np.zeros_like(blob), disc < 0),
    }
