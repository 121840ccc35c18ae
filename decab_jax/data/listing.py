"""Finds the images in a folder."""

import os
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from decab_jax.data.decoding import is_image
from decab_jax.data.labels import UNLABELED, class_name
from decab_jax.data.notices import counted, printable, some
from decab_jax.errors import InputError

# Besides every name that starts with a dot.
_SYSTEM_NAMES = {
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
    *("__macosx", "icon\r", "@eadir", "#recycle", "#snapshot", "@recycle", "lost+found", "__pycache__"),
}
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}


class Listing(NamedTuple):
    """Image files, in a fixed order. A folder or a link that cannot be followed is listed like one."""

    names: list[str]  # As the user knows them.
    paths: list[str]
    labels: list[str] | None = None
    remarks: tuple[str, ...] = ()  # What training should tell the user.


def list_folder(folder: Path, apart: Collection[Path] = ()) -> Listing:
    """At any depth, without entering the folders in `apart`."""
    # A link back to a folder that holds this one is a loop too.
    closed = frozenset(_identity(path) for path in (folder, *folder.resolve().parents, *apart))
    names, paths, others = [], [], []
    for name, path in _walk(_entries(str(folder)), "", closed):
        if is_image(path) or not os.path.isfile(path):  # noqa: PTH113 (`Path` may raise)
            names.append(printable(name))
            paths.append(path)
        else:
            others.append(name)
    if not paths:
        raise InputError("the folder holds no images" + (f", only {some(others, 3)}" if others else ""))
    remark = f"passing over {counted(len(others), 'file')} of other kinds: {some(others, 3)}"
    return Listing(names, paths, remarks=(remark,) if others else ())


def list_classes(folder: Path, apart: Collection[Path] = ()) -> Listing:
    """Each folder at the top is a class. Images beside those folders have no label."""
    found = list_folder(folder, apart)
    labels = [class_name(name.partition("/")[0]) if "/" in name else UNLABELED for name in found.names]
    classes, loose = set(labels) - {UNLABELED}, [name for name in found.names if "/" not in name]
    if not classes:
        raise InputError(
            "it has no class folders with images: put each class's images in a folder of its own"
        )
    if len(classes) > 1 and {name.lower() for name in classes} <= _SPLIT_NAMES:
        raise InputError(f"its folders ({some(sorted(classes))}) are splits, not classes: name one of them")
    remarks = list(found.remarks)
    if loose:
        remarks.append(f"{counted(len(loose), 'image')} in no class folder, so unlabelled: {some(loose, 3)}")
    folders = [x for x in _entries(str(folder)) if _is_folder(x) and Path(x).resolve() not in apart]
    if empty := [x.name for x in folders if class_name(printable(x.name)) not in {*classes, UNLABELED}]:
        remarks.append(f"folders without images are not classes: {some(empty)}")
    return found._replace(labels=labels, remarks=tuple(remarks))


def _walk(entries: list[os.DirEntry[str]], prefix: str, closed: frozenset) -> Iterator[tuple[str, str]]:
    """Follows links, except into a `closed` folder."""
    for entry in entries:
        name = prefix + entry.name
        try:
            if not entry.is_dir():
                # Not pipes or devices, but broken links.
                if entry.is_file() or not Path(entry).exists():
                    yield name, entry.path
            elif (identity := _identity(entry)) not in closed:
                yield from _walk(_entries(entry.path), f"{name}/", closed | {identity})
        except OSError:
            yield f"{name}/", entry.path


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [x for x in entries if not x.name.startswith(".") and x.name.lower() not in _SYSTEM_NAMES]
    # So that a copy on a system that spells accents otherwise has the same order.
    return sorted(shown, key=lambda entry: (unicodedata.normalize("NFC", entry.name), entry.name))


def _identity(folder: os.PathLike[str]) -> tuple[int, int]:
    status = Path(folder).stat()
    return status.st_dev, status.st_ino


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself.
        return False
