"""Finds and reads a model's files: JSON and safetensors, and never a pickle."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from decab_jax.errors import InputError
from decab_jax.paths import expand_home

_WEIGHTS = "model.safetensors"
_FLOATS = ("F64", "F32", "F16", "BF16")


def read_json(model: str, file: str, *, required: bool = True) -> dict[str, Any]:
    """Empty if a file that is not required is absent."""
    path = _find(model, file)
    if path is None:
        if required:
            raise InputError(f"it has no {file}")
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{file} is unreadable ({error})") from error
    if not isinstance(content, dict):
        raise InputError(f"{file} is not a JSON object")
    return content


def read_tensors(model: str) -> dict[str, np.ndarray]:
    """In float32, and without BatchNorm's counts of batches."""
    path = _find(model, _WEIGHTS)
    if path is None:
        raise InputError(f"it has no {_WEIGHTS} (.bin and .pth files are pickles, which are never read)")
    try:
        with safe_open(path, framework="numpy") as file:
            names = [name for name in file.offset_keys() if not name.endswith("num_batches_tracked")]
            return {name: _in_float32(file, name) for name in names}
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is damaged or unreadable ({error})") from error


def _in_float32(file: safe_open, name: str) -> np.ndarray:
    if (dtype := file.get_slice(name).get_dtype()) not in _FLOATS:
        raise InputError(f"{name} is stored as {dtype}, not as one of {', '.join(_FLOATS)}")
    tensor = file.get_tensor(name).astype(np.float32, copy=False)
    if not np.isfinite(tensor).all():
        raise InputError(f"{name} holds values that are not finite")
    return tensor


def _find(model: str, file: str) -> Path | None:
    folder = expand_home(model)
    if folder.is_dir():
        return folder / file if (folder / file).exists() else None
    if folder.exists():
        raise InputError(f"it is a file; name the folder that holds config.json and {_WEIGHTS}")
    if "/" not in model:  # A model on the hub is OWNER/NAME.
        raise InputError("there is no such folder")
    return _download(model, file)


def _download(model: str, file: str) -> Path | None:
    """Only once: a cached model starts without waiting for a network, and stays the same between runs."""
    # Slow to import, and most runs do without it.
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        found = try_to_load_from_cache(model, file) or hf_hub_download(model, file)
        return Path(found) if isinstance(found, str) else None  # The cache also remembers what a model lacks.
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.HFValidationError as error:
        raise InputError("there is no such folder") from error
    except errors.RepositoryNotFoundError as error:
        raise InputError("there is no such folder, nor a public model of that name on the hub") from error
    except errors.LocalEntryNotFoundError as error:
        raise InputError(
            f"there is no such folder, {file} is not in the cache, and the hub is unreachable or refused it"
        ) from error
    except (OSError, errors.HTTPError, errors.XetDownloadError) as error:
        raise InputError(f"the download of {file} failed ({' '.join(str(error).split())})") from error
