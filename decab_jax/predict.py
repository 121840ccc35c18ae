"""Labels images with a trained model, and scores how unlike its classes each one is."""

import argparse
import contextlib
import csv
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from decab_jax.cells import for_spreadsheets
from decab_jax.commands import reporting_errors, use_compilation_cache
from decab_jax.deploy.loading import load_model
from decab_jax.deploy.model import Predictions
from decab_jax.errors import InputError
from decab_jax.paths import AnyPath, expand_home, is_remote, to_path

COLUMNS = ("path", "label", "confidence", "ood_score")


def write_predictions(
    model: str | os.PathLike[str], images: Any, output: str | os.PathLike[str], probabilities: bool = False
) -> tuple[int, int]:
    """Returns the number of rows, and how many of them are of unreadable images."""
    path, trained, unreadable = _output_path(output, images), load_model(model), 0
    inputs, classes = trained.open(images), trained.class_names
    with _replacing(path) as file:
        writer = csv.writer(file)
        writer.writerow([*COLUMNS, *(f"p_{name}" for name in classes if probabilities)])
        for chunk in trained.predict(inputs):
            writer.writerows(_rows(chunk, classes, probabilities))
            for place, reason in chunk.errors.items():
                tqdm.write(f"Unreadable: {chunk.names[place]} ({reason})", sys.stderr)
            unreadable += len(chunk.errors)
        if unreadable == len(inputs.names):
            raise InputError("none of the images can be read")
    return len(inputs.names), unreadable


def _rows(chunk: Predictions, classes: Sequence[str], probabilities: bool) -> Iterator[list[str]]:
    for place, (name, row, ood_score) in enumerate(zip(*chunk[:3], strict=True)):
        numbers = [row.max(), ood_score, *(row if probabilities else ())]
        cells = [for_spreadsheets(classes[row.argmax()]), *(f"{number:.6f}" for number in numbers)]
        yield [for_spreadsheets(name), *([""] * len(cells) if place in chunk.errors else cells)]


def _output_path(output: str | os.PathLike[str], images: Any) -> Path:
    path = to_path(output)
    if is_remote(path) or path.is_dir() or os.fspath(output).endswith("/"):
        raise InputError(f"--output must be a file on this machine, not {output}")
    if path.is_file() and path.suffix.lower() != ".csv" and not _holds_predictions(path):
        raise InputError(f"--output would overwrite {path}, which is not a CSV")
    if isinstance(images, str | os.PathLike) and path.resolve() == expand_home(images).resolve():
        raise InputError(f"--output would overwrite --images ({path})")
    return Path(path)


def _holds_predictions(path: AnyPath) -> bool:
    """Or nothing, as the file that standard output is sent to does."""
    with path.open("rb") as file:
        return ",".join(COLUMNS).encode().startswith(file.read(len("path,label")))


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    """An earlier file is replaced only by a whole one."""
    try:
        if path.is_relative_to("/dev") and path.exists():  # Such as /dev/stdout.
            with _open(path) as file:
                yield file
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
            with _open(Path(scratch, path.name)) as file:
                yield file
            Path(scratch, path.name).replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error}") from error


def _open(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m decab_jax.predict", description=__doc__)
    parser.add_argument("--model", required=True, help="a run folder or an export")
    parser.add_argument(
        "--images", required=True, help="a folder, searched recursively; an image; an .npz; or a CSV of paths"
    )
    parser.add_argument("--output", default="predictions.csv", help="default: %(default)s")
    parser.add_argument("--probabilities", action="store_true", help="add a column for each class")
    options = parser.parse_args(argv)
    use_compilation_cache()
    with reporting_errors():
        rows, unreadable = write_predictions(**vars(options))
    blank = f" {unreadable} are of unreadable images, and have no label." if unreadable else ""
    print(f"Wrote {rows} rows to {options.output}.{blank}", file=sys.stderr)


if __name__ == "__main__":
    main()
