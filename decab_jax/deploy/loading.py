"""Finds the model in an export or a run folder."""

import os
import sys

from decab_jax.config.records import config_from_record
from decab_jax.deploy.folder import CARD, read_model
from decab_jax.deploy.model import Model
from decab_jax.deploy.trained import Trained
from decab_jax.errors import InputError
from decab_jax.experiment import prepare
from decab_jax.paths import AnyPath, bucket_errors_as_os_errors, to_path
from decab_jax.training import loop, platforms, run_folder
from decab_jax.training.checkpoints import Checkpoints


def load_model(name: str | os.PathLike[str]) -> Model:
    folder = to_path(name)
    try:
        with bucket_errors_as_os_errors():
            if (folder / CARD).exists():
                return read_model(folder)
            # A run that has been lengthened has set its results aside, and its model is out of date.
            if (folder / run_folder.MODEL / CARD).exists() and (folder / "results.json").exists():
                return read_model(folder / run_folder.MODEL)
            model = from_checkpoint(folder).model()
            print(f"Using the checkpoint of step {model.card['step']}.", file=sys.stderr)
            return model
    except OSError as error:
        raise InputError(f"the model in {folder} cannot be read: {error}") from error


def from_checkpoint(folder: AnyPath) -> Trained:
    """Changes nothing, since the run may be training."""
    checkpoints = Checkpoints(folder / "checkpoints")
    if not (folder / "config.json").exists() or not checkpoints.steps():
        raise InputError(f"{folder} is neither an export nor a run folder with a checkpoint")
    record = run_folder.saved_record(folder)
    assert record
    try:
        made = prepare(config_from_record(record), platforms.local_devices()[:1])
        if made.dataset.fingerprint() != record["data_fingerprint"]:
            raise InputError("the images or labels have changed")
        if made.encoder_fingerprint != record.get("encoder_fingerprint", ""):
            raise InputError("the encoder has changed, or is your own")
    except InputError as error:
        raise InputError(
            f"{folder} has no finished model, and its checkpoint cannot be used alone ({error}): "
            "work from the folder that it was started in, or run its training command again"
        ) from error
    state = checkpoints.read(loop.blank_progress(made.learner, made.dataset, made.mesh))[0].state
    return Trained(made, int(state.step), made.learner.snapshot(state))
