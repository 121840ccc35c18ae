"""Writes one self-contained page that compares and explains runs, finished or not."""

import argparse
import os
from collections.abc import Sequence

import jax

from decab_jax.commands import reporting_errors, use_compilation_cache
from decab_jax.errors import InputError, require
from decab_jax.paths import AnyPath, bucket_errors_as_os_errors, to_path
from decab_jax.reporting.page import Report, to_bytes
from decab_jax.reporting.runs import find_runs
from decab_jax.reporting.tables import to_markdown
from decab_jax.training.files import write_atomically

MOST = 12


def write_report(
    runs: Sequence[str | os.PathLike[str]],
    output: str | os.PathLike[str],
    save: str | os.PathLike[str] | None = None,
    most: int = MOST,
) -> str:
    """Returns the comparison, in Markdown. `save` is a folder for each table and figure as a file."""
    path = to_path(output)
    require(path.suffix.lower() in (".html", ".htm"), "--output", os.fspath(output), "an .html file")
    require(most >= 1, "--most", most, "at least 1")
    report = Report(find_runs(runs), most)
    _write(path, to_bytes(report.html))
    for name, contents in report.files.items() if save else ():
        _write(to_path(save or "") / name, contents)
    return to_markdown(report.comparison)


def _write(path: AnyPath, contents: bytes) -> None:
    try:
        with bucket_errors_as_os_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, contents)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error}") from error


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m decab_jax.report", description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or a folder of them")
    parser.add_argument("--output", default="report.html", help="default: %(default)s")
    parser.add_argument("--save", metavar="FOLDER", help="also write each table and figure there")
    parser.add_argument(
        "--most", type=int, default=MOST, help="rows to show in figures (default: %(default)s)"
    )
    options = parser.parse_args(argv)
    use_compilation_cache()
    with reporting_errors():
        print(write_report(**vars(options)), f"Report: {options.output}", sep="\n")


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # The accelerator may be training.
    main()
