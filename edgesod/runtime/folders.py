"""`edgesod predict`: image files in, one 8-bit map each out."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from edgesod.bundle import open_bundle
from edgesod.data.datasets import by_stem
from edgesod.data.images import Pixels, is_our_map, list_images, read_rgb, to_map, write_map
from edgesod.errors import InputError
from edgesod.files import PathLike
from edgesod.progress import track
from edgesod.runtime.predictor import chunks, load


def _destinations(inputs: Iterable[PathLike], out: Path) -> dict[Path, Path]:
    images: dict[Path, Path] = {}
    for source in map(Path, inputs):
        if not source.exists():
            raise InputError(f"There is no file or folder {source}.")
        if not (found := list_images(source) if source.is_dir() else [source]):
            raise InputError(f"There are no images in {source}.")
        images |= {path.parent.resolve() / path.name: path for path in found}
    destinations = {path: out / f"{path.stem}.png" for path in by_stem(list(images.values())).values()}
    for path, destination in destinations.items():
        if destination.exists() and (not is_our_map(destination) or destination.resolve() == path.resolve()):
            raise InputError(f"The map of {path} would replace {destination}. Choose another --out.")
    return destinations


def predict_files(
    bundle: PathLike,
    inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    threads: int | None = None,
    backend: str | None = None,
) -> dict[str, Any]:
    """Write `<stem>.png` into `out` for each file, and each image in each folder, of `inputs`.

    An earlier map is replaced, and no other file ever is. Unreadable images are skipped and listed as `failed`.
    """
    destinations = _destinations(
        inputs if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs], Path(out)
    )
    predictor = load(bundle, threads, backend)
    failed: list[str] = []

    def readable() -> Iterator[tuple[Path, Pixels]]:
        for path in track(destinations, "predicting"):
            try:
                yield path, read_rgb(path)
            except InputError as error:
                failed.append(str(error))

    for chunk in chunks(readable(), predictor.batch):
        for (path, _), probability in zip(chunk, predictor.predict_batch(rgb for _, rgb in chunk), strict=True):
            write_map(destinations[path], to_map(probability))
    if failed and len(failed) == len(destinations):
        raise InputError("\n".join(failed))
    written = len(destinations) - len(failed)
    return {
        "model": str(open_bundle(bundle)),
        "backend": predictor.runs_on,
        "out": str(out),
        "written": written,
        "failed": failed,
    }
