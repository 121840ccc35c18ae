"""DINOv2 as the transformers library saves it."""

from typing import Any

import numpy as np

from decab_jax.errors import require
from decab_jax.models.pretrained.tensors import Tensors

# What transformers assumes of a key that a config lacks.
_SIZES: dict[str, Any] = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "mlp_ratio": 4,
    "patch_size": 14,
    "image_size": 224,
}
_FIXED: dict[str, Any] = {"hidden_act": "gelu", "use_swiglu_ffn": False, "qkv_bias": True, "num_channels": 3}


def architecture(config: dict[str, Any]) -> dict[str, Any]:
    config = _SIZES | _FIXED | {"layer_norm_eps": 1e-6} | config
    for key, supported in _FIXED.items():
        require(config[key] == supported, key, config[key], repr(supported))
    for key in _SIZES:
        require(isinstance(config[key], int) and config[key] > 0, key, config[key], "a positive integer")
    width, heads, epsilon = config["hidden_size"], config["num_attention_heads"], config["layer_norm_eps"]
    require(width % heads == 0, "num_attention_heads", heads, f"a divisor of {width}")
    require(isinstance(epsilon, float) and epsilon > 0, "layer_norm_eps", epsilon, "a positive fraction")
    return {
        "family": "dinov2",
        "width": width,
        "depth": config["num_hidden_layers"],
        "heads": heads,
        "hidden": width * config["mlp_ratio"],
        "patch": config["patch_size"],
        "grid": config["image_size"] // config["patch_size"],
        "epsilon": epsilon,
    }


def variables(architecture: dict[str, Any], named: dict[str, np.ndarray]) -> dict[str, Any]:
    # A model with a classifier on top has this prefix.
    tensors = Tensors({name.removeprefix("dinov2."): tensor for name, tensor in named.items()})
    width, patch, grid = architecture["width"], architecture["patch"], architecture["grid"]
    kernel = tensors.take("embeddings.patch_embeddings.projection.weight", width, 3, patch, patch)
    positions = tensors.take("embeddings.position_embeddings", 1, 1 + grid**2, width)
    params = {
        "patches": {
            "kernel": kernel.transpose(2, 3, 1, 0).reshape(-1, width),
            "bias": tensors.take("embeddings.patch_embeddings.projection.bias", width),
        },
        "class_token": tensors.take("embeddings.cls_token", 1, 1, width),
        "class_position": positions[:, :1],
        "positions": positions[0, 1:].reshape(grid, grid, width),
        "norm": _norm(tensors, "layernorm", width),
    }
    for index in range(architecture["depth"]):
        params[f"block{index}"] = _block(tensors, f"encoder.layer.{index}", width, architecture["hidden"])
    tensors.require_all_taken(except_prefixes=("embeddings.mask_token", "classifier."))
    return {"params": params, "batch_stats": {}}


def _block(tensors: Tensors, name: str, width: int, hidden: int) -> dict[str, Any]:
    return {
        "attention_norm": _norm(tensors, f"{name}.norm1", width),
        "query": _dense(tensors, f"{name}.attention.attention.query", width, width),
        "key": _dense(tensors, f"{name}.attention.attention.key", width, width),
        "value": _dense(tensors, f"{name}.attention.attention.value", width, width),
        "output": _dense(tensors, f"{name}.attention.output.dense", width, width),
        "attention_gain": tensors.take(f"{name}.layer_scale1.lambda1", width),
        "mlp_norm": _norm(tensors, f"{name}.norm2", width),
        "expand": _dense(tensors, f"{name}.mlp.fc1", width, hidden),
        "reduce": _dense(tensors, f"{name}.mlp.fc2", hidden, width),
        "mlp_gain": tensors.take(f"{name}.layer_scale2.lambda1", width),
    }


def _dense(tensors: Tensors, name: str, inputs: int, outputs: int) -> dict[str, np.ndarray]:
    kernel = tensors.take(f"{name}.weight", outputs, inputs).T
    return {"kernel": kernel, "bias": tensors.take(f"{name}.bias", outputs)}


def _norm(tensors: Tensors, name: str, width: int) -> dict[str, np.ndarray]:
    return {"scale": tensors.take(f"{name}.weight", width), "bias": tensors.take(f"{name}.bias", width)}
