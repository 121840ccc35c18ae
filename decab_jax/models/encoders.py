"""The `model` section of a config, and the encoder that it names."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
from jax.typing import DTypeLike

from decab_jax.errors import InputError, require, require_one_of
from decab_jax.models.pretrained import build_encoder, load_pretrained
from decab_jax.models.resnet import ResNet
from decab_jax.models.wide_resnet import WideResNet

COLLECTIONS = ("params", "batch_stats")
_FROM_SCRATCH = ("name", "depth", "width", "stem_stride")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    name: str = "wide_resnet"
    depth: int = 28  # This and the width are the Wide ResNet's.
    width: float = 2.0
    stem_stride: int = 1  # 2 quarters the arithmetic, for runs on a CPU.
    pretrained: str = ""  # A model on the Hugging Face hub, or a folder, in place of the four above.
    frozen: bool = False  # Train only the heads, on features that are computed once.
    weak_views: int = 1  # Of each image, for a frozen encoder. The first is the image as it is.
    strong_views: int = 1

    def __post_init__(self) -> None:
        require_one_of("model.name", self.name, ("wide_resnet", "resnet50"))
        if self.pretrained:
            self._require_defaults(_FROM_SCRATCH, "model.pretrained names the encoder")
        elif self.name != "wide_resnet":
            self._require_defaults(("depth", "width"), f"{self.name} has one size")
        require(self.depth >= 10 and self.depth % 6 == 4, "model.depth", self.depth, "10, 16, 22, 28, …")
        require(self.width >= 1 / 16, "model.width", self.width, "at least 1/16")
        for field in ("stem_stride", "weak_views", "strong_views"):
            require(getattr(self, field) >= 1, f"model.{field}", getattr(self, field), "at least 1")

    def _require_defaults(self, fields: tuple[str, ...], reason: str) -> None:
        for field in fields:
            value, default = getattr(self, field), getattr(ModelSpec, field)
            require(value == default, f"model.{field}", value, f"left at {default}, since {reason}")


@dataclass(frozen=True, eq=False)
class Encoder:
    module: nn.Module  # (images, train) -> (N, D) float32 features
    blueprint: dict[str, Any] | None  # For `rebuild_encoder`. A user's own module has none.
    variables: dict[str, Any] | None = None  # What it starts from, if not at random.
    mean: tuple[float, ...] = ()  # The normalisation that those were trained with, if it is known.
    std: tuple[float, ...] = ()
    description: str = ""  # Of a user's own module.
    is_pretrained: bool = False  # An NNX module has variables whether it is or not.


def load_encoder(spec: ModelSpec, dtype: DTypeLike) -> Encoder:
    if not spec.pretrained:
        return Encoder(make_encoder(spec, dtype), {field: getattr(spec, field) for field in _FROM_SCRATCH})
    try:
        found = load_pretrained(spec.pretrained)
    except InputError as error:
        raise InputError(f"model.pretrained: {error}") from error
    module = build_encoder(found.architecture, dtype)
    return Encoder(module, found.architecture, found.variables, found.mean, found.std, is_pretrained=True)


def rebuild_encoder(blueprint: dict[str, Any], dtype: DTypeLike) -> nn.Module:
    if "family" in blueprint:
        return build_encoder(blueprint, dtype)
    return make_encoder(ModelSpec(**blueprint), dtype)


def make_encoder(spec: ModelSpec, dtype: DTypeLike) -> nn.Module:
    """One that is trained from scratch. Heads take their size from the features that they are given."""
    if spec.name == "resnet50":
        return ResNet(stem_stride=spec.stem_stride, dtype=dtype)
    return WideResNet(spec.depth, spec.width, spec.stem_stride, dtype)
