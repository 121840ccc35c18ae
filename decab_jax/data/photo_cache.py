"""Keeps each image file's decoded pixels, so that only new and changed files are decoded again.

A source has a file of pixels, and an index of their rows that is replaced whole once they are on disk. Rows
are only ever added, or copied to a new file, so a run that is reading them needs no lock.
"""

import contextlib
import math
import os
import shutil
import time
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import numpy as np
import PIL

from decab_jax.data import stored
from decab_jax.data.duplicates import digest
from decab_jax.data.images import ImageSet
from decab_jax.data.notices import warn
from decab_jax.errors import InputError
from decab_jax.paths import cache_folder

# Sources are forgotten, least recently used first, beyond these.
MOST_BYTES, MOST_IDLE_SECONDS = 20 * 2**30, 30 * 86_400
_SOURCES_OF_A_RUN = 4  # So many are always kept, or a large one would push out the next.

_VERSION = f"1 {PIL.__version__}"  # Raise the number whenever a file would decode to other pixels.
_SECONDS_BETWEEN_SAVES, _MOST_UNUSED_SHARE = 10, 0.25


def stamp(path: str) -> int:
    """Changes with the file, even if it is replaced by one of the same size and date."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return digest(ascii(path).encode())
    facts = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    return digest(ascii((path, facts)).encode())


class Shelf:
    """One source's images, by their files' stamps."""

    def __init__(self, folder: Path) -> None:
        self._pixels, self._index = folder / "pixels", folder / "index.npz"
        self.shape: tuple[int, ...] = ()  # Of one image.
        self._rows: dict[int, int] = {}
        self._digests: list[int] = []
        self._saved_at, self._unsaved = time.monotonic(), False
        try:
            self._load()
        except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
            self.clear()

    def __contains__(self, stamp: int) -> bool:
        return stamp in self._rows

    def clear(self) -> None:
        self._index.unlink(missing_ok=True)
        self._pixels.unlink(missing_ok=True)
        self.shape, self._rows, self._digests = (), {}, []

    def add(self, stamp: int, image: np.ndarray) -> None:
        pixels = image.tobytes()
        with self._pixels.open("ab") as file:
            file.write(pixels)
        self._digests.append(digest(pixels))
        self.shape, self._rows[stamp], self._unsaved = image.shape, len(self._rows), True
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.save()

    def take(self, stamps: Sequence[int]) -> ImageSet:
        """These images. The others are dropped once they are worth the copying."""
        wanted = dict.fromkeys(stamps)
        if len(wanted) < (1 - _MOST_UNUSED_SHARE) * len(self._rows):
            self._keep_only(list(wanted))
        rows = np.array([self._rows[stamp] for stamp in stamps])
        return ImageSet(self._read(rows), digests=np.array(self._digests, np.uint64)[rows])

    def save(self) -> None:
        if not self._unsaved:
            return
        with self._pixels.open("ab") as file:
            os.fsync(file.fileno())
        partial = self._index.with_name("index.partial")
        with partial.open("wb") as file:
            stamps = np.array(list(self._rows), np.uint64)
            digests = np.array(self._digests[: len(stamps)], np.uint64)
            np.savez(file, shape=self.shape, stamps=stamps, digests=digests)
        partial.replace(self._index)
        self._saved_at, self._unsaved = time.monotonic(), False

    def _load(self) -> None:
        with self._index.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as index:
            self.shape, self._digests = tuple(index["shape"].tolist()), index["digests"].tolist()
            self._rows = {stamp: row for row, stamp in enumerate(index["stamps"].tolist())}
        size = len(self._rows) * math.prod(self.shape)
        if self._pixels.stat().st_size < size:
            raise EOFError
        # What a killed process left behind.
        os.truncate(self._pixels, size)
        self._pixels.with_suffix(".partial").unlink(missing_ok=True)

    def _read(self, rows: np.ndarray) -> stored.Images:
        return stored.Selection([(stored.ImageFile(self._pixels, (len(self._rows), *self.shape)), rows)])

    def _keep_only(self, stamps: list[int]) -> None:
        rows, partial = [self._rows[stamp] for stamp in stamps], self._pixels.with_suffix(".partial")
        with partial.open("wb") as file:
            file.writelines(chunk.data for chunk in stored.in_chunks(self._read(np.array(rows))))
        # First, so that a kill cannot leave the old index beside the new rows.
        self._unsaved = False
        self._index.unlink(missing_ok=True)
        partial.replace(self._pixels)
        self._rows = {stamp: row for row, stamp in enumerate(stamps)}
        self._digests, self._unsaved = [self._digests[row] for row in rows], True


@contextlib.contextmanager
def open_shelf(source: str, size: int) -> Iterator[Shelf]:
    """For this process alone. What has been added is kept, even after an error or Ctrl-C."""
    root = cache_folder("photos")
    folder = root / f"{digest(ascii((_VERSION, size, source)).encode()):016x}"
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _wait_for(_lock(folder)):
            folder.mkdir(mode=0o700, exist_ok=True)
            os.utime(folder)
            _forget_others(folder)
            shelf = Shelf(folder)
            try:
                yield shelf
            finally:
                shelf.save()
    except OSError as error:
        raise InputError(
            f"its decoded images cannot be kept in {root} ({error}): "
            "make room there, or set XDG_CACHE_HOME to a folder on a larger disk"
        ) from error


def _lock(folder: Path) -> filelock.BaseFileLock:
    """Lock files cannot be deleted safely, so sources share a fixed number."""
    return filelock.FileLock(folder.with_name(f"{folder.name[:2]}.lock"))


def _wait_for(lock: filelock.BaseFileLock) -> contextlib.AbstractContextManager:
    try:
        return lock.acquire(timeout=5)
    except filelock.Timeout:
        warn("waiting for another process that is decoding images")
        return lock.acquire()


def _forget_others(own: Path) -> None:
    total = 0
    for rank, (used_at, size, folder) in enumerate(sorted(_usage(own.parent), reverse=True)):
        total += size
        is_spare = total > MOST_BYTES or time.time() - used_at > MOST_IDLE_SECONDS
        if is_spare and rank >= _SOURCES_OF_A_RUN and folder != own:
            _remove(folder, own)


def _usage(root: Path) -> Iterator[tuple[float, int, Path]]:
    """When each source was last used, and its bytes."""
    for folder in root.iterdir():
        with contextlib.suppress(OSError):  # A lock file, or a folder that another process has just removed.
            yield folder.stat().st_mtime, sum(file.stat().st_size for file in folder.iterdir()), folder


def _remove(folder: Path, own: Path) -> None:
    lock, shares_ours = _lock(folder), _lock(folder).lock_file == _lock(own).lock_file
    with (
        contextlib.suppress(filelock.Timeout),
        contextlib.nullcontext() if shares_ours else lock.acquire(blocking=False),
    ):
        shutil.rmtree(folder, ignore_errors=True)
