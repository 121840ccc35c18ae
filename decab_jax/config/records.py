"""Settings as an earlier release recorded them."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from decab_jax.config.settings import default_config
from decab_jax.methods import PARTS


def with_later_fields(saved: Mapping[str, Any]) -> dict[str, Any]:
    """`saved`, with the default for each field added since: a new field's default is the old behaviour."""
    defaults = default_config().to_dict()
    for name, part in PARTS.items():
        # A config leaves methods' fields unset, and a record holds only the methods in use.
        del defaults[name]
        if name in saved:
            defaults[name] = {field.name: field.default for field in dataclasses.fields(part)}
    return _overlaid(json.loads(json.dumps(defaults)) | {"encoder_fingerprint": ""}, saved)


def config_from_record(saved: Mapping[str, Any]) -> ConfigDict:
    """One that resolves to those settings, in the precision that they were trained in."""
    config, fields = default_config(), with_tuples(with_later_fields(saved))
    config.update({name: value for name, value in fields.items() if name in config})
    config.update(batch_scale=1, precision=saved["hardware"]["dtype"])  # A record's values are scaled.
    return config


def with_tuples(value: Any) -> Any:
    """Undoes JSON's lists."""
    if isinstance(value, Mapping):
        return {name: with_tuples(entry) for name, entry in value.items()}
    return tuple(map(with_tuples, value)) if isinstance(value, list | tuple) else value


def _overlaid(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    sections = [name for name, value in under.items() if isinstance(value, Mapping) and name in over]
    return {**under, **over, **{name: _overlaid(under[name], over[name]) for name in sections}}
