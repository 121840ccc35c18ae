"""Opens a run folder where its run left off."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from decab_jax.config.records import with_later_fields
from decab_jax.data.splits import Split
from decab_jax.errors import InputError, StorageError
from decab_jax.paths import AnyPath, bucket_errors_as_os_errors
from decab_jax.training import run_folder
from decab_jax.training.checkpoints import Checkpoints, Progress
from decab_jax.training.files import set_aside
from decab_jax.training.recorder import Recorder, record_in


@contextlib.contextmanager
def open_run(
    folder: AnyPath,
    record: Mapping[str, Any],
    split: Split,
    blank: Progress,
    settings_at_length: Callable[[int], Mapping[str, Any]] | None,
) -> Iterator[tuple[Recorder, Progress]]:
    """The folder's recorder, and its latest checkpoint on the host, or else `blank`.

    `settings_at_length` is None for a run whose `steps` cannot change.
    """
    with run_folder.claim(folder) as (saved, check_claim), _explained(folder):
        checkpoints, steps = Checkpoints(folder / "checkpoints"), record["steps"]
        if saved:
            latest = max(checkpoints.steps(), default=0)
            is_resized = saved["method"] == record["method"] and saved["steps"] != steps
            if latest and is_resized and not settings_at_length:
                raise InputError(
                    f"steps was {saved['steps']} in {folder}, and cannot change: "
                    f"the stages of {record['method']} are shares of it"
                )
            # Defaults that depend on the length follow it, so they are compared at the saved one.
            then = settings_at_length(saved["steps"]) if is_resized and settings_at_length else {}
            alike = {**record, **then, "steps": steps}
            run_folder.check_can_continue(folder, with_later_fields(saved), alike, latest)
        progress = checkpoints.restore(blank)
        step = int(progress.state.step)
        if saved and step:
            print(_resuming(step, saved["steps"], steps), flush=True)
        if saved and step < steps and (results := folder / "results.json").exists():
            kept = set_aside(results, f"results-{saved['steps']}")
            print(f"The earlier results are now {kept}.", flush=True)
        # A finished run keeps the record of the versions and hardware that trained it.
        if not (saved and saved["steps"] == step == steps):
            run_folder.write_record(folder, record, split)
        with record_in(folder, step, checkpoints, check_claim) as recorder:
            yield recorder, progress


@contextlib.contextmanager
def _explained(folder: AnyPath) -> Iterator[None]:
    try:
        with bucket_errors_as_os_errors():
            yield
    except OSError as error:
        raise StorageError(
            f"cannot write to {folder}: {error}. Earlier checkpoints are whole, "
            "and the same command resumes once that is put right"
        ) from error


def _resuming(step: int, planned: int, steps: int) -> str:
    if planned == steps:
        return f"Resuming from step {step} of {steps}."
    return (
        f"Resuming from step {step}, now to {steps} steps rather than {planned}. Warm-ups and rate schedules "
        "are shares of the new total, so the result may differ from a run planned that way from the start."
    )
