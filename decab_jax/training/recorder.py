"""All that a run prints and writes as it goes."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from decab_jax.paths import AnyPath, bucket_errors_as_os_errors, is_remote
from decab_jax.training.checkpoints import Checkpoints, Progress
from decab_jax.training.files import write_atomically, write_json
from decab_jax.training.metrics_log import MetricsLog
from decab_jax.training.run_folder import EVIDENCE, MODEL

# A bucket cannot append, so there each flush uploads the whole log.
_FLUSH_SECONDS = 30


class Recorder:
    """Records nothing, as every process but the lead does."""

    profile_folder: Path | None = None

    def say(self, text: str) -> None:
        pass

    def log(self, step: int, split: str, values: dict[str, Any]) -> None:
        pass

    def save(self, progress: Progress) -> None:
        pass

    def wait(self) -> None:
        """Until the last checkpoint is whole."""

    def finish(
        self, results: dict[str, Any], evidence: bytes, write_model: Callable[[AnyPath], None]
    ) -> None:
        pass


class _FolderRecorder(Recorder):
    def __init__(
        self,
        folder: AnyPath,
        logs: Path,
        step: int,
        checkpoints: Checkpoints,
        check_claim: Callable[[], None],
    ) -> None:
        self._folder, self._logs, self._checkpoints, self._check_claim = (
            folder,
            logs,
            checkpoints,
            check_claim,
        )
        self._log, self._flushed = MetricsLog(logs, step), time.monotonic()
        self._uploaded: dict[Path, int] = {}
        self.profile_folder = logs / "profile"

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError), tqdm.external_write_mode():
            print(text, flush=True)

    def log(self, step: int, split: str, values: dict[str, Any]) -> None:
        self._checkpoints.check()
        self._log.write(step, split, values)
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            try:
                with bucket_errors_as_os_errors():
                    self._flush()
            except OSError as error:  # Nothing is at stake until the next checkpoint.
                self.say(f"The log could not be stored, and will be tried again: {error}")
            self._flushed = time.monotonic()

    def save(self, progress: Progress) -> None:
        self._flush()  # First, or a kill could leave a checkpoint without the lines that led to it.
        self._checkpoints.save(progress)

    def wait(self) -> None:
        self._checkpoints.wait()

    def finish(
        self, results: dict[str, Any], evidence: bytes, write_model: Callable[[AnyPath], None]
    ) -> None:
        self._check_claim()
        is_finished = (self._folder / "results.json").exists()
        if not (is_finished and (self._folder / MODEL / "model.json").exists()):
            write_model(self._folder / MODEL)  # First, since the results vouch for these.
        if not (is_finished and (self._folder / EVIDENCE).exists()):
            write_atomically(self._folder / EVIDENCE, evidence)
        if not is_finished:
            write_json(self._folder / "results.json", results)

    def close(self) -> None:
        with contextlib.closing(self._log):
            self._checkpoints.wait()
            self._flush()

    def _flush(self) -> None:
        self._check_claim()
        self._log.flush()
        for path in filter(Path.is_file, self._logs.rglob("*")) if is_remote(self._folder) else ():
            if self._uploaded.get(path) != (size := path.stat().st_size):
                write_atomically(self._folder / path.relative_to(self._logs), path.read_bytes())
                self._uploaded[path] = size


@contextlib.contextmanager
def record_in(
    folder: AnyPath, step: int, checkpoints: Checkpoints, check_claim: Callable[[], None]
) -> Iterator[Recorder]:
    """From `step` on. A bucket's logs are written on this machine and copied there."""
    with contextlib.ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()) if is_remote(folder) else folder)
        if is_remote(folder) and (folder / "metrics.jsonl").exists():
            (logs / "metrics.jsonl").write_bytes((folder / "metrics.jsonl").read_bytes())
        recorder = _FolderRecorder(folder, logs, step, checkpoints, check_claim)
        yield stack.enter_context(contextlib.closing(recorder))
