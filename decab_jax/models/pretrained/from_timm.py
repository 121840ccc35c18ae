"""The plain ResNets as the timm library saves them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from decab_jax.errors import InputError, require
from decab_jax.models.pretrained.architectures import build_encoder
from decab_jax.models.pretrained.tensors import Tensors

# The blocks in each stage, and whether they are bottlenecks.
RESNETS = {
    "resnet18": ([2, 2, 2, 2], False),
    "resnet34": ([3, 4, 6, 3], False),
    "resnet50": ([3, 4, 6, 3], True),
    "resnet101": ([3, 4, 23, 3], True),
    "resnet152": ([3, 8, 36, 3], True),
}
_LAYER_NUMBERS = {"first": 1, "second": 2, "reduce": 1, "spatial": 2, "expand": 3}
_NORM_NAMES = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


def architecture(kind: str, config: dict[str, Any], named: dict[str, np.ndarray]) -> dict[str, Any]:
    """The config does not give the width, which is read from the stem."""
    blocks, bottleneck = RESNETS[kind]
    # Some, such as another activation, would change the network and leave no trace in the weights.
    require(not config.get("model_args"), "model_args", config.get("model_args"), "absent")
    if "bn1.weight" not in named:
        raise InputError("its weights lack bn1.weight")
    channels = named["bn1.weight"].size
    return {"family": "resnet", "blocks": list(blocks), "channels": channels, "bottleneck": bottleneck}


def variables(architecture: dict[str, Any], named: dict[str, np.ndarray]) -> dict[str, Any]:
    tensors, encoder = Tensors(named), build_encoder(architecture, jnp.float32)
    shapes = jax.eval_shape(lambda: encoder.init(jax.random.key(0), jnp.zeros((1, 32, 32, 3)), False))
    flat = {path: _take(tensors, path, leaf.shape) for path, leaf in flatten_dict(shapes).items()}
    tensors.require_all_taken(except_prefixes=("fc.",))
    return unflatten_dict(flat)


def _take(tensors: Tensors, path: tuple[str, ...], shape: tuple[int, ...]) -> np.ndarray:
    _, *layer, _, leaf = path
    convolution, norm = _names(*layer)
    if leaf != "kernel":
        return tensors.take(f"{norm}.{_NORM_NAMES[leaf]}", *shape)
    height, width, inputs, outputs = shape
    return tensors.take(f"{convolution}.weight", outputs, inputs, height, width).transpose(2, 3, 1, 0)


def _names(block: str, layer: str = "") -> tuple[str, str]:
    """What timm calls a layer's convolution and its BatchNorm."""
    if block == "stem":
        return "conv1", "bn1"
    stage, index = block.removeprefix("stage").split("_block")
    prefix = f"layer{int(stage) + 1}.{index}"
    if layer == "shortcut":
        return f"{prefix}.downsample.0", f"{prefix}.downsample.1"
    return f"{prefix}.conv{_LAYER_NUMBERS[layer]}", f"{prefix}.bn{_LAYER_NUMBERS[layer]}"
