"""Decodes many images in threads, in order and in bounded memory."""

import collections
import os
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from PIL import Image

from decab_jax.data import stored
from decab_jax.data.decoding import (
    OversizedError,
    Shape,
    UnreadableError,
    check_header,
    decode_file,
    decode_image,
)
from decab_jax.data.images import to_pil
from decab_jax.data.notices import printable
from decab_jax.errors import InputError

type Item = str | np.ndarray | Image.Image  # A file's path, or an image.

# Beyond this, threads only queue for the interpreter.
_MOST_THREADS, _MOST_IN_CHUNK = 16, 256


def decode_all(items: Iterable[Item], shape: Shape) -> Generator[np.ndarray | str]:
    """Each item's pixels, or why it has none."""
    threads = _thread_count()
    ahead = max(2 * threads, chunk_length(*shape) if shape else 0)
    pool, coming = ThreadPoolExecutor(threads, "decoding"), collections.deque[Future]()
    try:
        for item in items:
            coming.append(pool.submit(_decode, item, shape))
            if len(coming) > ahead:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def chunk_length(height: int, width: int) -> int:
    return max(1, min(_MOST_IN_CHUNK, stored.CHUNK_BYTES // (3 * height * width)))


def check_headers(paths: Iterable[str]) -> dict[str, str]:
    """Refuses an oversized image before any is decoded. Returns why others are already known to be bad."""
    reasons = {}
    for path in paths:
        try:
            check_header(path)
        except OversizedError as error:
            raise InputError(f"{printable(path)}: {error}") from error
        except UnreadableError as error:
            reasons[path] = str(error)
    return reasons


def _decode(item: Item, shape: Shape) -> np.ndarray | str:
    try:
        if isinstance(item, str):
            return decode_file(item, shape)
        return decode_image(to_pil(item) if isinstance(item, np.ndarray) else item, shape)
    except UnreadableError as error:
        return str(error)


def _thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)
