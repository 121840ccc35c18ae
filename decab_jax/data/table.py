"""Reads a CSV of paths and labels, as a spreadsheet saves it."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from decab_jax.data.decoding import has_image_suffix
from decab_jax.data.labels import class_name
from decab_jax.data.listing import Listing
from decab_jax.errors import InputError

SUFFIXES = (".csv", ".tsv")

_DELIMITERS, _HEADER_WITHIN = ",;\t|", 30
# The first of each is the proper one, and wins over the others.
_HEADINGS = {
    "path": ("path", "filepath", "file", "filename", "image", "imagepath", "imagename", "photo"),
    "label": ("label", "labels", "class", "classname", "category"),
}


class _Layout(NamedTuple):
    delimiter: str
    start: int  # The first line of images, from 0.
    header: list[str]
    path: int
    label: int | None


def list_table(table: Path) -> Listing:
    """Relative paths start from the table's folder."""
    try:
        lines = io.StringIO(table.read_bytes().decode("utf-8-sig"), newline="").readlines()
    except UnicodeDecodeError as error:
        raise InputError('it is not UTF-8 text: save it again as "CSV UTF-8"') from error
    layout = _layout(lines)
    rows = list(_rows(lines, layout))
    if not rows:
        raise InputError("it lists no images")
    names = [_unescaped(name) for name, _ in rows]
    found = [_find(table.parent, name) for name, _ in rows]
    paths = [path or str(table.parent / name) for path, name in zip(found, names, strict=True)]
    if not any(found):
        raise InputError(
            f"none of its paths exists, such as {paths[0]}: relative paths start from the CSV's own folder"
        )
    return Listing(names, paths, None if layout.label is None else _labels([label for _, label in rows]))


def _layout(lines: list[str]) -> _Layout:
    """From the header, which may follow a title. Without one, the columns are the path and the label."""
    for number, line in enumerate(lines[:_HEADER_WITHIN]):
        splits = {delimiter: _cells(line, delimiter) for delimiter in _DELIMITERS}
        for delimiter, cells in splits.items():
            is_header = not any(map(has_image_suffix, cells))
            if is_header and (path := _column(cells, "path")) is not None:
                return _Layout(delimiter, number + 1, cells, path, _column(cells, "label"))
        for delimiter, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            if cells and has_image_suffix(cells[0]):
                # With more columns, or under headings that mean nothing here, the label would be a guess.
                if any(cells[2:]) or any(above.strip() for above in lines[:number]):
                    raise _no_header(lines)
                return _Layout(delimiter, number, cells, 0, 1 if len(cells) > 1 else None)
    raise _no_header(lines)


def _no_header(lines: list[str]) -> InputError:
    first = next((line.strip() for line in lines if line.strip()), None)
    if first is None:
        return InputError("it is empty")
    return InputError(f"it needs a header with the columns 'path' and 'label', but begins {first[:80]!r}")


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [x.strip() for x in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _column(cells: list[str], name: str) -> int | None:
    headings = [re.sub(r"[\s_\-\ufeff]", "", cell.lower()) for cell in cells]
    wanted = (name,) if name in headings else _HEADINGS[name]
    found = [column for column, heading in enumerate(headings) if heading in wanted]
    if len(found) > 1:
        both = " and ".join(repr(cells[column]) for column in found)
        raise InputError(f"its columns {both} could each be the {name}: call exactly one '{name}'")
    return found[0] if found else None


def _rows(lines: list[str], layout: _Layout) -> Iterator[tuple[str, str]]:
    """Each image's two cells."""
    reader = csv.reader(lines[layout.start :], delimiter=layout.delimiter, skipinitialspace=True, strict=True)
    line, width = layout.start + 1, len(layout.header)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row] + [""] * (width - len(row))
            path, label = cells[layout.path], "" if layout.label is None else cells[layout.label]
            if any(cells[width:]):
                raise csv.Error(f"it has more than {width} cells; quote any that holds {layout.delimiter!r}")
            if label and not path:
                raise csv.Error(f"it has the label {label!r} but no path")
            # Tables that were joined repeat their header.
            if path and (has_image_suffix(path) or path.lstrip("\ufeff") != layout.header[layout.path]):
                yield path, label
            line = layout.start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line} cannot be read: {error}") from error


def _unescaped(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from taking it for a formula."""
    return cell[1:] if re.match(r"'[=+\-@\t\r]", cell) else cell


def _labels(cells: list[str]) -> list[str]:
    labels = [class_name(_unescaped(cell)) for cell in cells]
    # pandas writes whole numbers as 1.0 in a column that has gaps.
    if all(re.fullmatch(r"-?\d+([.,]0+)?", label) for label in labels):
        return [re.sub(r"[.,]0+", "", label) for label in labels]
    return labels


def _find(folder: Path, cell: str) -> str | None:
    return next(filter(os.path.lexists, (str(folder / name) for name in _spellings(cell))), None)


def _spellings(cell: str) -> Iterator[str]:
    """As written, as Windows and macOS would mean it, and as `printable` would have written it."""
    name = _unescaped(cell)
    yield from (name, cell)
    yield from (unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))
    yield os.fsdecode(re.sub(rb"\\x([89a-f][0-9a-f])", lambda x: bytes([int(x[1], 16)]), name.encode()))
