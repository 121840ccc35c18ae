"""Reads an .npz file of any size."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from decab_jax.data import stored
from decab_jax.data.cache import collect
from decab_jax.data.images import Chunk, ImageSet, check_layout, to_rgb
from decab_jax.errors import InputError
from decab_jax.paths import AnyPath, absolute


def read_npz(path: AnyPath, size: int) -> ImageSet:
    with _opened(path) as arrays:
        member, labels = arrays.zip.getinfo("image.npy"), arrays.get("label")
    contents = f"{member.CRC} {member.file_size}"
    images = collect(f"{absolute(path)} {size}", contents, _chunks(path, size)).images
    return ImageSet(images, None if labels is None else _checked_labels(labels, len(images)))


def count_images(path: AnyPath) -> int:
    with _opened(path) as arrays, arrays.zip.open("image.npy") as member:
        return _read_header(member)[0][0]


def each_image(path: AnyPath) -> Iterator[np.ndarray]:
    """At its own size, and without the cache."""
    try:
        for chunk in _chunks(path, 0):
            yield from chunk.images
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


@contextlib.contextmanager
def _opened(path: AnyPath) -> Iterator[Any]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            if "image" not in arrays.files:
                raise InputError(f"it has no array named 'image', only {arrays.files}")
            yield arrays
    except InputError:
        raise
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"it cannot be read as an .npz file: {error}") from error


def _chunks(path: AnyPath, size: int) -> Iterator[Chunk]:
    """NumPy reads an array only whole."""
    with _opened(path) as arrays, arrays.zip.open("image.npy") as member:
        shape, by_column = _read_header(member)
        whole, image_bytes = arrays["image"] if by_column else None, math.prod(shape[1:])
        for rows in stored.chunk_rows((shape[0], max(image_bytes, 3 * size**2))):
            if whole is None:
                pixels = np.frombuffer(member.read(len(rows) * image_bytes), np.uint8)
                yield Chunk(to_rgb(pixels.reshape(len(rows), *shape[1:]), size))
            else:
                yield Chunk(to_rgb(whole[rows], size))


def _read_header(member: IO[bytes]) -> tuple[tuple[int, ...], bool]:
    """The shape, and whether the array is in Fortran order."""
    is_first_version = np.lib.format.read_magic(member) == (1, 0)
    header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, by_column, dtype = header(member)
    check_layout(shape, dtype)
    return shape, by_column


def _checked_labels(labels: np.ndarray, count: int) -> np.ndarray:
    if labels.shape not in ((count,), (count, 1)):
        raise InputError(
            f"'label' must have one entry for each of the {count} images, not shape {labels.shape}"
        )
    if labels.dtype.kind in "US":
        return (np.strings.decode(labels, "utf-8") if labels.dtype.kind == "S" else labels).ravel()
    if labels.dtype.kind not in "biuf" or not np.all(np.isfinite(labels) & (labels == np.floor(labels))):
        raise InputError("'label' must hold whole numbers or strings")
    return labels.astype(np.int64).ravel()
