"""What the commands share."""

import contextlib
import sys
from collections.abc import Iterator

import jax

from decab_jax.errors import InputError, StorageError
from decab_jax.paths import cache_folder


def use_compilation_cache() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compilation")))


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, StorageError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
