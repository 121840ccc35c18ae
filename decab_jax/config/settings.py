"""The config's fields, and its translation into checked, frozen settings.

Each section is declared once, as a dataclass beside the code that uses it.
"""

import copy
import dataclasses
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ml_collections import ConfigDict, config_dict

from decab_jax.augment.views import AugmentSpec
from decab_jax.config.photos import photo_settings
from decab_jax.config.tables import laptop_cell, lla_cell, recipe_cell
from decab_jax.data.archives import Archive
from decab_jax.data.sampling import MAX_DRAWS
from decab_jax.data.spec import DataSpec
from decab_jax.errors import InputError, require, require_one_of
from decab_jax.methods import PARTS, parse_method
from decab_jax.methods.interface import AddOn, Base, Part
from decab_jax.methods.task import Task
from decab_jax.models.encoders import ModelSpec
from decab_jax.models.own import own_encoder
from decab_jax.training.optimizer import OptimizerSpec

_TABLES = ("lla", "photos", "laptop")


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """The fields at the top level of a config."""

    method: str = "decab"
    table: str = ""  # Fills unset fields: from LLA's tables, to suit photos, or to suit a laptop.
    seed: int = 0
    steps: int = 250_000
    labeled_batch: int = 64
    unlabeled_batch: int = 128
    batch_scale: int = 1  # See `scale_batch`.
    ema_decay: float = 0.999  # 0 scores the live weights.
    precision: str = "auto"  # bfloat16 on accelerators and float32 on CPUs.
    log_every: int = 100
    eval_every: int = 500
    checkpoint_every: int = 5000
    stream: str = "auto"  # Whether the images stay off the devices: "always", "never", or if they are many.
    steps_per_call: int = 0  # 0 is one on accelerators, and a few on CPUs.
    profile_steps: int = 0  # Steps to trace with JAX's profiler before training.

    def __post_init__(self) -> None:
        for name in (
            "steps",
            "labeled_batch",
            "unlabeled_batch",
            "batch_scale",
            "log_every",
            "eval_every",
            "checkpoint_every",
        ):
            require(getattr(self, name) >= 1, name, getattr(self, name), "at least 1")
        for name in ("steps_per_call", "profile_steps"):
            require(getattr(self, name) >= 0, name, getattr(self, name), "at least 0")
        most = MAX_DRAWS // max(self.labeled_batch, self.unlabeled_batch, 4)
        require(self.steps <= most, "steps", self.steps, f"at most {most} at these batch sizes")
        require(0 <= self.seed < 2**32, "seed", self.seed, "from 0 to 2³² − 1")
        require(0 <= self.ema_decay < 1, "ema_decay", self.ema_decay, "from 0 to below 1")
        require(self.table in ("", *_TABLES), "table", self.table, f"{', '.join(_TABLES)} or empty")
        require_one_of("precision", self.precision, ("auto", "bfloat16", "float32"))
        require_one_of("stream", self.stream, ("auto", "always", "never"))

    def scale_batch(self) -> "RunSpec":
        """The same images in fewer, larger steps, with a moving average over as many of them."""
        return dataclasses.replace(
            self,
            steps=-(-self.steps // self.batch_scale),
            labeled_batch=self.labeled_batch * self.batch_scale,
            unlabeled_batch=self.unlabeled_batch * self.batch_scale,
            ema_decay=self.ema_decay**self.batch_scale,
        )


_OWN_METHODS, OWN_ENCODER = "own_methods", "own_encoder"
_SECTIONS = {"data": DataSpec, "augment": AugmentSpec, "model": ModelSpec, "optimizer": OptimizerSpec}


@dataclass(frozen=True, kw_only=True)
class Settings:
    run: RunSpec
    data: DataSpec
    augment: AugmentSpec
    model: ModelSpec
    optimizer: OptimizerSpec
    base: Base
    add_ons: tuple[AddOn, ...]

    def to_dict(self) -> dict[str, Any]:
        """Laid out as a config is, with only the methods in use."""
        sections = {name: getattr(self, name) for name in _SECTIONS}
        sections |= {part.name: part for part in (self.base, *self.add_ons)}
        return dataclasses.asdict(self.run) | {
            name: dataclasses.asdict(spec) for name, spec in sections.items()
        }


def default_config() -> ConfigDict:
    """A locked config. A field that a method may choose is None until a flag or a file sets it."""
    config = _section(RunSpec)
    for name, spec in _SECTIONS.items():
        config[name] = _section(spec)
    for name, part in PARTS.items():
        config[name] = _section(part, unset=True)
    config.optimizer.weight_decay = None
    return config.lock()


def add_method(config: ConfigDict, part: type[Part]) -> None:
    """Lets `config.method` name a base or an add-on of your own, whose fields become a section."""
    is_free = part.name.isidentifier() and part.name not in (*config, "network", _OWN_METHODS, OWN_ENCODER)
    require(is_free, f"{part.__name__}.name", part.name, "one word that the config does not use yet")
    with config.unlocked():
        config[_OWN_METHODS] = (*own_methods(config), part)
        config[part.name] = _section(part, unset=True).lock()


def set_encoder(config: ConfigDict, module: Any, variables: Mapping[str, Any] | None = None) -> None:
    """Puts a Flax module of your own in place of `model.name` or `model.pretrained`."""
    with config.unlocked():
        config[OWN_ENCODER] = own_encoder(module, variables)
    config.model.pretrained = ""


def own_methods(config: ConfigDict) -> tuple[type[Part], ...]:
    return config.get(_OWN_METHODS, ())


def _section(spec: type, unset: bool = False) -> ConfigDict:
    section = ConfigDict()
    for field in dataclasses.fields(spec):
        if field.default_factory is not dataclasses.MISSING:
            section[field.name] = {name: vars(entry) for name, entry in field.default_factory().items()}
            continue
        section[field.name] = config_dict.placeholder(_plain_type(field.type))
        section[field.name] = None if unset else field.default
    return section


def _plain_type(declared: Any) -> type:
    origin, arguments = typing.get_origin(declared), typing.get_args(declared)
    if origin in (types.UnionType, typing.Annotated):
        return _plain_type(arguments[0])
    return type(arguments[0]) if origin is typing.Literal else origin or declared


def resolve(config: ConfigDict, task: Task | None = None, on_cpu: bool = True) -> Settings:
    """Checks the config and fills what it leaves unset: from the table, the add-ons, the base, the dataclass.

    Methods' defaults may depend on the data, so they apply only once `task` is known.
    """
    values = config.to_dict()
    own = values.pop(OWN_ENCODER, None)
    known = PARTS | {part.name: part for part in values.pop(_OWN_METHODS, ())}
    sections = {name: values.pop(name) for name in (*_SECTIONS, *known)}
    data = sections["data"]
    data["archives"] = {name: Archive(**entry) for name, entry in data["archives"].items()}
    base, add_ons = parse_method(_build(RunSpec, values).method, known)
    parts = (*reversed(add_ons), base)
    names = [part.name for part in parts]
    is_pretrained = own.is_pretrained if own else bool(sections["model"]["pretrained"])

    def fill(layer: Mapping[str, Any]) -> None:
        for field, value in layer.items():
            section, _, name = field.rpartition(".")
            target = sections[section] if section else values
            if target[name] is None:
                target[name] = value

    if values["table"] == "lla":
        fill(lla_cell(names, _build(DataSpec, data), task))
    elif values["table"] == "laptop":
        fill(laptop_cell(names))
    elif values["table"] == "photos":
        fill(photo_settings(is_pretrained, sections["model"]["frozen"], on_cpu, task))
    if "balance" in names and not is_pretrained:
        fill(recipe_cell(_build(RunSpec, values).steps, sections["optimizer"]["name"]))
    for part in parts:
        fill(part.defaults(task) if task else {})
    run = _build(RunSpec, values)
    specs = {name: _build(spec, sections[name]) for name, spec in _SECTIONS.items()}
    specs["optimizer"] = specs["optimizer"].scale_batch(run.batch_scale)
    return Settings(
        run=run.scale_batch(),
        **specs,
        base=_build(base, sections[base.name]),
        add_ons=tuple(_build(add_on, sections[add_on.name]) for add_on in add_ons),
    )


def resolve_at_length(config: ConfigDict, task: Task, on_cpu: bool, steps: int) -> Settings:
    """With the defaults of a run of that many steps, as its log counts them."""
    planned = copy.deepcopy(config)
    planned.steps = steps * resolve(config).run.batch_scale
    return resolve(planned, dataclasses.replace(task, steps=steps), on_cpu)


def _build(spec: Any, values: Mapping[str, Any]) -> Any:
    """None stands for the default, except in a field whose type allows it."""
    optional = {field.name: isinstance(field.type, types.UnionType) for field in dataclasses.fields(spec)}
    if unknown := [name for name in values if name not in optional]:
        raise InputError(f"unknown config field {unknown[0]!r} among {', '.join(optional)}")
    return spec(**{name: value for name, value in values.items() if value is not None or optional[name]})
