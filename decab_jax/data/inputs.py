"""Images that are handed over directly: for predictions, and from Python."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from decab_jax.data import npz, table
from decab_jax.data.decoding import OversizedError, check_size
from decab_jax.data.duplicates import digest_each
from decab_jax.data.images import ImageSet, check_layout, mixed_sizes, to_rgb
from decab_jax.data.labels import to_labels
from decab_jax.data.listing import Listing, list_folder
from decab_jax.data.notices import printable
from decab_jax.data.parallel import Item, check_headers, chunk_length, decode_all
from decab_jax.data.photos import read_photos
from decab_jax.data.places import local_path
from decab_jax.errors import InputError
from decab_jax.paths import bucket_errors_as_os_errors, expand_home, to_path


class Decoded(NamedTuple):
    images: np.ndarray  # (n, height, width, 3) uint8, with zeros for an unreadable image.
    errors: Mapping[int, str]  # Why an image is unreadable, by its position in this chunk.


@dataclass(frozen=True)
class Inputs:
    """Iterating gives the images in chunks, in the order of `names`, and may be repeated."""

    names: Sequence[str]
    items: Callable[[], Iterable[Item]]
    height: int
    width: int

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Decoded]:
        blank = np.zeros((self.height, self.width, 3), np.uint8)
        with contextlib.closing(decode_all(self.items(), (self.height, self.width))) as results:
            while chunk := list(itertools.islice(results, chunk_length(self.height, self.width))):
                errors = {place: result for place, result in enumerate(chunk) if isinstance(result, str)}
                yield Decoded(np.stack([blank if isinstance(x, str) else x for x in chunk]), errors)


def open_images(source: Any, height: int, width: int) -> Inputs:
    """Checks `source` at once, and decodes it only as it is iterated, to the pixels that training gets.

    It is the path of a folder, an image, an .npz file or a CSV; a uint8 array; or a sequence of paths, uint8
    arrays or PIL images.
    """
    if isinstance(source, str | os.PathLike):
        try:
            with bucket_errors_as_os_errors():
                return _open_path(os.fspath(source), height, width)
        except (InputError, OSError) as error:
            raise InputError(f"{printable(os.fspath(source))}: {error}") from error
    items = _checked(source)
    if isinstance(items, np.ndarray):
        return Inputs([str(row) for row in range(len(items))], lambda: items, height, width)
    names = [printable(item) if isinstance(item, str) else str(row) for row, item in enumerate(items)]
    located = _located(items)
    check_headers(item for item in located if isinstance(item, str))
    return Inputs(names, lambda: located, height, width)


def to_image_set(source: Any, labels: Any, size: int) -> ImageSet:
    """From an array or a sequence, as `open_images` takes them. A `size` of 0 leaves images as they are.

    Unreadable files are listed and left out, with their labels.
    """
    if isinstance(source, str | os.PathLike):
        raise InputError(f"images must be an array or a sequence, not the one path {os.fspath(source)!r}")
    items = _checked(source)
    items = items if isinstance(items, np.ndarray) else _located(items)
    values = None if labels is None else to_labels(labels, len(items))
    if isinstance(items, np.ndarray) and (not size or items.shape[1:3] == (size, size)):
        images = to_rgb(items, size)
    elif len(paths := [item for item in items if isinstance(item, str)]) == len(items):
        return read_photos(paths, values, size, key="\0".join(sorted(paths)), title="the images")
    else:
        images = _decode_into_memory(items, size)
    return ImageSet(images, values, digests=digest_each(images))


def _open_path(source: str, height: int, width: int) -> Inputs:
    if source.lower().endswith(".npz"):
        path = to_path(source)
        names = [str(row) for row in range(npz.count_images(path))]
        return Inputs(names, lambda: npz.each_image(path), height, width)
    local = local_path(source)
    if local.is_dir():
        listing = list_folder(local)
    elif local.suffix.lower() in table.SUFFIXES:
        listing = table.list_table(local)
    else:
        listing = Listing([printable(local.name)], [str(local)])
    check_headers(listing.paths)
    return Inputs(listing.names, lambda: listing.paths, height, width)


def _checked(source: Any) -> np.ndarray | list[Item]:
    if isinstance(source, Image.Image):
        source = [source]
    elif hasattr(source, "__array__"):
        array = np.asarray(source)
        if array.dtype.kind not in "OUT":
            check_layout(array.shape, array.dtype)
            if array.shape[2:] == (3,):
                raise InputError(f"shape {array.shape} is that of one colour image: put it in a list")
            return array
        # A table's only column may hold the paths.
        source = (array[:, 0] if array.shape[1:] == (1,) else array).tolist()
    if not isinstance(source, Iterable) or isinstance(source, str | bytes | Mapping):
        raise InputError(f"images must be a path, an array or a sequence, not {type(source).__name__}")
    if items := [_checked_item(item, row) for row, item in enumerate(source)]:
        return items
    raise InputError("there are no images")


def _checked_item(item: Any, row: int) -> Item:
    if isinstance(item, str | os.PathLike):
        return os.fsdecode(item)
    try:
        if isinstance(item, Image.Image):
            check_size(item)
            return item
        if not hasattr(item, "__array__"):
            raise InputError(f"it must be a path, a uint8 array or a PIL image, not {type(item).__name__}")
        array = np.asarray(item)
        check_layout((1, *array.shape), array.dtype)
    except (InputError, OversizedError) as error:
        raise InputError(f"image {row}: {error}") from error
    return array


def _located(items: list[Item]) -> list[Item]:
    return [str(expand_home(item).absolute()) if isinstance(item, str) else item for item in items]


def _decode_into_memory(items: np.ndarray | list[Item], size: int) -> np.ndarray:
    images = np.empty(0, np.uint8)
    with contextlib.closing(decode_all(items, (size, size) if size else None)) as results:
        for row, result in enumerate(results):
            if isinstance(result, str):
                raise InputError(f"image {row} cannot be read: {result}")
            if not row:
                images = np.empty((len(items), *result.shape), np.uint8)
            if result.shape != images.shape[1:]:
                raise mixed_sizes(f"image {row}", result.shape, images.shape[1:])
            images[row] = result
    return images
