"""Orbax checkpoints of a run. The state is the same on every device, so one process saves a host copy."""

import contextlib
import logging
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp_v0
from etils import epath
from orbax.checkpoint import v1 as ocp

from decab_jax.errors import InputError
from decab_jax.evaluation.predictor import Snapshot
from decab_jax.paths import AnyPath, absolute, is_remote
from decab_jax.training.diagnostics import Totals
from decab_jax.training.files import set_aside
from decab_jax.training.state import TrainState

_KEPT = 2


class Best(NamedTuple):
    """The evaluated step with the highest balanced accuracy on the validation set."""

    step: int
    balanced_accuracy: float
    snapshot: Snapshot  # On the host.


class Progress(NamedTuple):
    """Everything that a checkpoint holds."""

    state: TrainState
    best: Best | None  # None without a validation set.
    training_seconds: float
    totals: Totals  # Since the last line of the log, on the host. Saved as metadata, and only if not zero.


class Checkpoints:
    """Orbax's own manager would join in JAX's pre-emption protocol, for one process alone."""

    def __init__(self, folder: AnyPath) -> None:
        self._folder = absolute(folder)
        self._writer = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def steps(self) -> list[int]:
        """Of the finished checkpoints, in order."""
        return sorted(
            int(path.name) for path in self._entries() if path.name.isdecimal() and _is_finished(path)
        )

    def read(self, blank: Progress) -> tuple[Progress, dict[int, str]]:
        """The newest sound checkpoint, on the host, or else `blank`; and what is wrong with newer ones."""
        progress, damaged = blank, {}
        for step in reversed(self.steps()):
            try:
                progress = _load(self._folder / str(step), blank)
                break
            except Exception as error:  # Orbax lets through whatever a parser makes of a damaged file.
                damaged[step] = _first_line(error)
        if damaged and progress is blank:
            reasons = "; ".join(f"{step}: {reason}" for step, reason in damaged.items())
            raise InputError(
                f"no checkpoint in {self._folder} can be read ({reasons}): put back a copy, "
                "or choose another --workdir"
            )
        return progress, damaged

    def restore(self, blank: Progress) -> Progress:
        """As `read`, for the process that trains, which clears away what is damaged or unfinished."""
        progress, damaged = self.read(blank)
        for step, reason in damaged.items():
            kept = set_aside(self._folder / str(step), f"damaged-{step}")
            print(f"The checkpoint of step {step} is damaged ({reason}). It is now {kept}.", flush=True)
        self._remove_unfinished()
        return progress

    def save(self, progress: Progress) -> None:
        """In the background, from host arrays that nothing will change."""
        self.wait()
        self._saving = self._writer.submit(self._write, progress)

    def check(self) -> None:
        """Raises the error of a save that has failed."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _write(self, progress: Progress) -> None:
        step = int(progress.state.step)
        metadata: dict[str, Any] = {"crc32": _checksum(progress)}
        if progress.totals.steps:
            metadata["totals"] = jax.tree.map(lambda total: total.tolist(), progress.totals._asdict())
        try:
            _save(self._folder / str(step), _tree(progress), metadata)
        except Exception as error:  # TensorStore's are all ValueErrors.
            raise OSError(f"the checkpoint of step {step} failed: {_first_line(error)}") from error
        for old in self.steps()[:-_KEPT]:
            (self._folder / str(old)).rmtree()

    def _remove_unfinished(self) -> None:
        for path in self._entries():
            if ".orbax-checkpoint-tmp" in path.name or (path.name.isdecimal() and not _is_finished(path)):
                path.rmtree()
                print(f"Removed {path}, a checkpoint that was never finished.", flush=True)

    def _entries(self) -> list[epath.Path]:
        return list(self._folder.iterdir()) if self._folder.exists() else []


def _is_finished(path: epath.Path) -> bool:
    """On a disk Orbax renames a finished checkpoint. In a bucket it adds a file."""
    return not is_remote(path) or (path / "commit_success.txt").exists()


def _save(path: epath.Path, tree: dict[str, Any], metadata: dict[str, Any]) -> None:
    """Through Orbax's older interface, since `v1.save` waits for every process whatever its options say."""
    alone = _this_process_alone().multiprocessing_options.v0()
    handler = ocp_v0.CompositeCheckpointHandler(
        composite_options=ocp_v0.CompositeOptions(multiprocessing_options=alone),
        state=ocp_v0.PyTreeCheckpointHandler(use_zarr3=True, multiprocessing_options=alone),
    )
    with _errors_unlogged(), ocp_v0.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
        items = ocp_v0.args.Composite(state=ocp_v0.args.PyTreeSave(tree))
        checkpointer.save(path, items, custom_metadata=metadata)


def _load(path: epath.Path, blank: Progress) -> Progress:
    with _errors_unlogged(), _this_process_alone():
        tree = ocp.load(path, _tree(blank))
        found = ocp.metadata(path)
    # Orbax passes over metadata that it cannot read, and does not notice a changed byte in an array.
    if found.init_timestamp_nsecs is None:
        raise ValueError("its metadata cannot be read")
    metadata: Any = found.custom_metadata or {}
    zeros = blank.totals._asdict()
    totals = jax.tree.map(lambda zero, x: np.array(x, zero.dtype), zeros, metadata.get("totals", zeros))
    progress = Progress(**tree, totals=Totals(**totals))
    if metadata and metadata["crc32"] != _checksum(progress):
        raise ValueError("its arrays do not match their checksum")
    return progress


def _tree(progress: Progress) -> dict[str, Any]:
    return {name: part for name, part in progress._asdict().items() if name != "totals"}


def _checksum(tree: Any) -> int:
    """A sum, so that it does not depend on the order in which a later release keeps the arrays."""
    return sum(zlib.crc32(np.ravel(leaf).view(np.uint8).data) for leaf in jax.tree.leaves(tree)) % 2**32


def _this_process_alone() -> ocp.Context:
    context = ocp.Context()
    if jax.process_count() > 1:
        context.multiprocessing.active_processes = {0}
    return context


@contextlib.contextmanager
def _errors_unlogged() -> Iterator[None]:
    """Orbax logs a page of traceback for each error that it also raises."""

    def is_other(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR or "orbax" not in record.pathname

    logging.getLogger("absl").addFilter(is_other)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_other)


def _first_line(error: BaseException) -> str:
    """Of the error at the root, without the source locations that TensorStore appends."""
    if error.__cause__:
        return _first_line(error.__cause__)
    return str(error).strip().partition("\n")[0].partition(" [source locations")[0] or type(error).__name__
