"""From a list of image files to the images that a run trains on."""

import contextlib
from pathlib import Path

import numpy as np
from tqdm import tqdm

from decab_jax.data.images import ImageSet, mixed_sizes
from decab_jax.data.labels import UNLABELED
from decab_jax.data.notices import counted, printable, some, warn
from decab_jax.data.parallel import check_headers, decode_all
from decab_jax.data.photo_cache import Shelf, open_shelf, stamp
from decab_jax.errors import InputError


def read_photos(paths: list[str], labels: np.ndarray | None, size: int, *, key: str, title: str) -> ImageSet:
    """Lists the unreadable files and leaves them out. `key` names the source in the cache."""
    here = Path.cwd()
    stamps = [stamp(str(here / path)) for path in paths]
    with open_shelf(key, size) as shelf:
        if not any(stamp in shelf for stamp in stamps):
            shelf.clear()  # With a `size` of 0, the new images may have another shape.
        # Failures are not kept, since their cause may pass.
        new = {stamp: path for stamp, path in zip(stamps, paths, strict=True) if stamp not in shelf}
        reasons = check_headers(new.values())
        reasons |= _decode({x: path for x, path in new.items() if path not in reasons}, shelf, size, title)
        if reasons:
            lines = "".join(f"\n  {path}: {reasons[path]}" for path in new.values() if path in reasons)
            warn(f"{title}: leaving out {counted(len(reasons), 'unreadable image')}:{lines}")
        readable = np.array([stamp in shelf for stamp in stamps])
        if not readable.any():
            raise InputError("none of its images can be read")
        found = shelf.take([stamp for stamp in stamps if stamp in shelf])
    found = found._replace(paths=np.array([printable(path) for path in paths], object)[readable])
    if labels is None:
        return found
    if lost := sorted({str(x) for x in np.setdiff1d(labels, labels[readable]).tolist()} - {UNLABELED}):
        warn(f"{title}: leaving out classes that have no readable image: {some(lost)}")
    return found._replace(labels=labels[readable])


def _decode(paths: dict[int, str], shelf: Shelf, size: int, title: str) -> dict[str, str]:
    """Shelves each file under its stamp. Returns why any could not be decoded."""
    reasons = {}
    with (
        contextlib.closing(decode_all(paths.values(), (size, size) if size else None)) as results,
        tqdm(results, f"Decoding {title}", len(paths), unit=" images", disable=not paths) as progress,
    ):
        for result, (file_stamp, path) in zip(progress, paths.items(), strict=True):
            if isinstance(result, str):
                reasons[path] = result
            elif shelf.shape in ((), result.shape):
                shelf.add(file_stamp, result)
            else:
                raise mixed_sizes(printable(path), result.shape, shelf.shape)
    return reasons
