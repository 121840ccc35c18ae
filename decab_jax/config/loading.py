"""Loads a config file, or a shipped config by name, and applies command-line overrides."""

import itertools
import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from decab_jax.config.settings import OWN_ENCODER, add_method, default_config, own_methods
from decab_jax.errors import InputError
from decab_jax.paths import expand_home

_PACKAGE = Path(__file__).parents[1]
# The wheel carries the configs inside the package; a checkout has them beside it.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.py"))}


def load_config(source: str | ConfigDict, overrides: Sequence[str] = ()) -> ConfigDict:
    """A shipped config, a file's `get_config()` or a copy of a config, with `--config.FIELD=VALUE` flags."""
    config = _over_defaults(source) if isinstance(source, ConfigDict) else _read(source)
    # One flag at a time, so that an error can name it.
    starts = [at for at, word in enumerate(overrides) if at == 0 or word.startswith("--")]
    for start, stop in itertools.pairwise([*starts, len(overrides)]):
        _override(config, overrides[start:stop])
    return config


def set_fields(config: ConfigDict, fields: Mapping[str, Any]) -> None:
    """By their dotted names."""
    for name, value in fields.items():
        try:
            config.update_from_flattened_dict({name: value})
        except (AttributeError, KeyError) as error:
            raise InputError(f"unknown config field {name}") from error
        except TypeError as error:
            raise InputError(f"cannot set {name} to {value!r}: {_reason(error)}") from error


def _read(name: str) -> ConfigDict:
    path = shipped_configs().get(name, expand_home(name))
    if not path.is_file():
        raise InputError(f"config {name!r} is neither a file nor one of {', '.join(shipped_configs())}")
    try:
        return _over_defaults(runpy.run_path(str(path))["get_config"]())
    except (AttributeError, KeyError, TypeError, SyntaxError) as error:
        raise InputError(
            f"{path} must define get_config(), setting only known fields: {_reason(error)}"
        ) from error


def _over_defaults(given: ConfigDict) -> ConfigDict:
    config = default_config()
    for part in own_methods(given):
        add_method(config, part)
    if OWN_ENCODER in given:
        with config.unlocked():
            config[OWN_ENCODER] = given[OWN_ENCODER]
    config.update(given.to_dict())
    return config


def _override(config: ConfigDict, words: Sequence[str]) -> None:
    argv, parsed = ["decab_jax", *words], flags.FlagValues()
    try:
        config_flags.DEFINE_config_dict("config", config, flag_values=parsed, sys_argv=argv)
        leftover = parsed(argv)[1:]
    except (AttributeError, KeyError) as error:
        hint = _reason(error).partition("Did you mean")[2].strip("'")
        field = words[0].removeprefix("--config.").partition("=")[0]
        raise InputError(
            f"unknown config field {field}." + (f" Did you mean{hint}" if hint else "")
        ) from error
    except (flags.Error, LookupError, TypeError, ValueError, SyntaxError) as error:
        raise InputError(f"cannot apply {' '.join(words)}: {_reason(error)}") from error
    if leftover:
        raise InputError(f"unexpected argument {leftover[0]!r}: overrides look like --config.FIELD=VALUE")


def _reason(error: Exception) -> str:
    """On one line. ml-collections nests the repr of one KeyError, with its hint, inside another."""
    return " ".join(str(error).replace("\\n", " ").replace("\\", "").split())
