"""The stored description of a pretrained encoder, and the module that it describes.

Runs and exports keep the description, so a family's keys, and what they mean, must never change.
"""

from typing import Any

import flax.linen as nn
from jax.typing import DTypeLike

from decab_jax.errors import require_one_of
from decab_jax.models.dinov2 import Dinov2
from decab_jax.models.resnet import ResNet


def build_encoder(architecture: dict[str, Any], dtype: DTypeLike) -> nn.Module:
    """Maps (normalised (N, H, W, 3) images, train) to (N, D) float32 features."""
    sizes = dict(architecture)
    family = sizes.pop("family", None)
    require_one_of("A pretrained encoder's family", family, ("dinov2", "resnet"))
    if family == "dinov2":
        return Dinov2(**sizes, dtype=dtype)
    blocks = tuple(sizes.pop("blocks"))
    return ResNet(blocks, **sizes, stem_size=7, stem_stride=2, stem_pooling=True, dtype=dtype)
