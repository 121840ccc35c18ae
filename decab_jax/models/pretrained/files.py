"""Finds and reads a model's files: JSON and safetensors, and never a pickle."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from decab_jax.errors import InputError

_WEIGHTS = "model.safetensors"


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
    path = _find(model, _WEIGHTS)
    if path is None:
        raise InputError(f"it has no {_WEIGHTS} (.bin and .pth files are pickles, which are never read)")
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is damaged or unreadable ({error})") from error


def _find(model: str, file: str) -> Path | None:
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder / file if (folder / file).exists() else None
    if folder.exists():
        raise InputError(f"it is a file; name the folder that holds config.json and {_WEIGHTS}")
    return _download(model, file)


def _download(model: str, file: str) -> Path | None:
    """The hub's client keeps a cache, and answers from it when there is no network."""
    from huggingface_hub import errors, hf_hub_download  # Slow to import, and most runs do without it.

    try:
        return Path(hf_hub_download(model, file))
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
