"""Claims a run folder: one process at a time, and only for the run that it already holds."""

import contextlib
import io
import json
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from typing import Any

import filelock
import numpy as np

import decab_jax
from decab_jax.data.dataset import Dataset
from decab_jax.data.splits import Split
from decab_jax.errors import InputError, StorageError
from decab_jax.paths import AnyPath, bucket_errors_as_os_errors, is_remote
from decab_jax.training.files import write_atomically, write_json
from decab_jax.training.lease import Held, hold_lease

FORMAT_VERSION = 1
MODEL, EVIDENCE = "model", "evidence.npz"
_CONTENTS: tuple[str, ...] = (
    "config.json",
    "split.npz",
    "metrics.jsonl",
    "results.json",
    "checkpoints",
    "tensorboard",
)
_CONTENTS += (MODEL, EVIDENCE, "model.json")  # The last is an export's, which would hide the run's own model.
# Sources may move, since the fingerprint covers what they hold.
_PLACES = ("train", "test", "unlabeled", "ood", "tfds_dir", "archives")
# These may change between restarts.
_MAY_CHANGE = (
    *("steps", "log_every", "eval_every", "checkpoint_every", "versions", "hardware", "class_names"),
    *("steps_per_call", "profile_steps", "table", "stream", "model.pretrained", "counts", "derived"),
    *(f"data.{name}" for name in _PLACES),
)


@contextlib.contextmanager
def claim(folder: AnyPath) -> Iterator[tuple[dict[str, Any] | None, Callable[[], None]]]:
    """Locks the folder. Yields its `config.json` if it has one, and a check that the lock still holds."""
    with contextlib.ExitStack() as stack:
        try:
            with bucket_errors_as_os_errors():
                check = stack.enter_context(_lock(folder))
                saved = saved_record(folder)
        except (filelock.Timeout, Held) as error:
            raise InputError(
                f"another process is training in {folder}: give this one its own --workdir"
            ) from error
        except OSError as error:
            raise InputError(f"cannot use {folder} as --workdir: {error}") from error
        try:
            yield saved, check
        except Held as error:
            raise StorageError(f"another process took over {folder} while this one was silent") from error


@contextlib.contextmanager
def _lock(folder: AnyPath) -> Iterator[Callable[[], None]]:
    if is_remote(folder):
        with hold_lease(str(folder / ".lock")) as check:
            yield check
        return
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".lock").acquire(blocking=False):
        yield lambda: None


def saved_record(folder: AnyPath) -> dict[str, Any] | None:
    paths = (folder / name for name in _CONTENTS)
    present = [path.name for path in paths if path.exists() and (not path.is_dir() or any(path.iterdir()))]
    if not present:
        return None
    try:
        record = json.loads((folder / "config.json").read_bytes())
        version = record["format_version"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{folder} holds {present[0]} but is not a run folder: choose another --workdir"
        ) from error
    if version != FORMAT_VERSION:
        raise InputError(f"{folder} has format version {version}: it needs a newer decab_jax")
    return record


def make_record(
    settings: Mapping[str, Any], dataset: Dataset, encoder_fingerprint: str, hardware: Mapping[str, Any]
) -> dict[str, Any]:
    """The contents of `config.json`."""
    libraries = ("jax", "flax", "optax", "orbax-checkpoint", "numpy")
    record = {
        "format_version": FORMAT_VERSION,
        **settings,
        "class_names": dataset.class_names,
        "counts": dataset.counts(),
        "data_fingerprint": dataset.fingerprint(),
        "encoder_fingerprint": encoder_fingerprint,
        "hardware": hardware,
        "versions": {
            "decab_jax": decab_jax.__version__,
            **{name: metadata.version(name) for name in libraries},
        },
    }
    return json.loads(json.dumps(record))  # Tuples become lists, as in a saved record.


def essentials(record: Mapping[str, Any]) -> dict[str, Any]:
    """What the processes of one run must have in common."""
    settings = {
        **record,
        "data": {name: value for name, value in record["data"].items() if name not in _PLACES},
        "model": {name: value for name, value in record["model"].items() if name != "pretrained"},
    }
    return {
        "images or labels": settings.pop("data_fingerprint"),
        "versions": settings.pop("versions"),
        "settings": settings,
    }


def check_can_continue(
    folder: AnyPath, saved: Mapping[str, Any], record: Mapping[str, Any], step: int
) -> None:
    """Refuses to put other settings or images on top of the work in `folder`, checkpointed at `step`."""
    if not step and (folder / "results.json").exists():
        raise InputError(f"{folder} holds a finished run without its checkpoints: choose another --workdir")
    metrics = folder / "metrics.jsonl"
    if not step and not (metrics.exists() and metrics.read_bytes()):
        return  # It stopped before its first log, so there is nothing to lose.
    if differences := list(_differences(saved, record)):
        raise InputError(f"{folder} holds another run ({'; '.join(differences)}): choose another --workdir")
    if record["steps"] < step:
        raise InputError(f"steps is {record['steps']}, but {folder} is already at step {step}")


def _differences(saved: Mapping[str, Any], record: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, before in saved.items():
        field, now = prefix + name, record.get(name)
        if field in _MAY_CHANGE or name not in record or before == now:
            continue
        if isinstance(now, Mapping):
            yield from _differences(before, now, f"{field}.")
        elif field == "data_fingerprint":
            yield "the images or labels differ"
        elif field == "encoder_fingerprint":
            yield "the encoder or its pretrained weights differ"
        else:
            yield f"{field} was {before!r} and is now {now!r}"


def write_record(folder: AnyPath, record: Mapping[str, Any], split: Split) -> None:
    write_json(folder / "config.json", record)
    arrays = io.BytesIO()
    np.savez(arrays, **split._asdict())
    write_atomically(folder / "split.npz", arrays.getvalue())
