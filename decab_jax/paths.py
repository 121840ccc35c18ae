"""Places that a user names: on this machine, or in Cloud Storage."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from decab_jax.errors import InputError

type AnyPath = Path | epath.Path


def to_path(name: str | os.PathLike[str]) -> AnyPath:
    text = os.fspath(name)
    if re.match("gs://[^/]", text):
        import fsspec.config

        # gcsfs would trust old listings, and read an object that has grown only to its former size.
        fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
        return epath.Path(text)
    # Such a name would otherwise become a local folder, and vanish with a pre-empted machine.
    if re.match(r"gs:/|\w+://", text):
        raise InputError(f"{text} is neither a local path nor gs://BUCKET/...")
    return expand_home(text)


def expand_home(name: str | os.PathLike[str]) -> Path:
    """`Path.expanduser` fails for a name such as ~old.jpg."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def is_remote(path: AnyPath) -> bool:
    return str(path).startswith("gs://")


def absolute(path: AnyPath) -> epath.Path:
    """`resolve` would take gs:// for a local folder."""
    return epath.Path(path if is_remote(path) else path.resolve())


@contextlib.contextmanager
def bucket_errors_as_os_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # By name, since importing these takes a second.
        if type(error).__module__.startswith(("gcsfs", "aiohttp", "google.auth")):
            raise OSError(f"Cloud Storage: {error}") from error
        raise


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "decab_jax" / name
