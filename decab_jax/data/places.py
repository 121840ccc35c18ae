"""Tells a path on this machine from the name of a TFDS data set."""

import difflib
import os
import re
from pathlib import Path

from decab_jax.data.archives import OFFICIAL_ARCHIVES
from decab_jax.errors import InputError
from decab_jax.paths import expand_home, is_remote, to_path

_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


def local_path(source: str) -> Path:
    """An existing folder, CSV or image file."""
    if is_remote(to_path(source)):
        raise InputError("only .npz files are read from Cloud Storage: copy it to this machine")
    path = expand_home(source)
    if not source or not path.exists():
        raise InputError(f"there is no such folder or file{_where_else(path)}")
    if path.suffix.lower() in _SPREADSHEETS and path.is_file():
        raise InputError('workbooks are not read: save the sheet as "CSV UTF-8"')
    return path


def could_be_tfds(source: str) -> bool:
    """By its spelling: NAME, with any /CONFIG, :VERSION and @SPLIT."""
    return bool(re.fullmatch(r"[A-Za-z]\w*([/:@].*)?", source)) and not re.search(r"://|/$", source)


def is_tfds(source: str, tfds_dir: str) -> bool:
    """Whether TFDS knows the name, whatever the working folder holds."""
    if not could_be_tfds(source):
        return False
    name = re.split("[/:@]", source)[0]
    if name in OFFICIAL_ARCHIVES or (":" in source and not Path(source).exists()):
        return True  # The colon may follow a community's name, which only TFDS can look up.
    try:
        # TFDS is slow to import, and a machine that trains on other sources need not have it.
        from decab_jax.data.tfds_source import knows
    except ImportError:
        return False
    return knows(name, tfds_dir)


def _where_else(path: Path) -> str:
    whole = path.absolute()
    missing = next((x for x in (*reversed(whole.parents), whole) if not x.exists()), whole)
    try:
        close = difflib.get_close_matches(missing.name, os.listdir(missing.parent), 1)  # noqa: PTH208
    except OSError:
        close = []
    guess = f"; did you mean {missing.parent / close[0] / whole.relative_to(missing)}?" if close else ""
    return ("" if path.is_absolute() else f" in {Path.cwd()}") + guess
