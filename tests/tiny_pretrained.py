"""Tiny random checkpoints in the hub's layout, written without PyTorch. Each writer returns its folder."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

# Unlike ImageNet's, so that a test can tell whose normalisation was used.
MEAN, STD = (0.5, 0.45, 0.4), (0.25, 0.3, 0.2)


class _Weights(dict):
    """Nothing is left at 0 or 1, where a mix-up of two tensors would not show."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def normal(self, name, *shape, std=0.1):
        self[name] = self.rng.normal(0, std, shape).astype(np.float32)

    def gain(self, name, size, middle=1.0):
        self[name] = self.rng.uniform(0.7 * middle, 1.3 * middle, size).astype(np.float32)

    def kernel(self, name, outputs, *inputs):
        self.normal(f"{name}.weight", outputs, *inputs, std=np.prod(inputs) ** -0.5)

    def linear(self, name, outputs, *inputs):
        self.kernel(name, outputs, *inputs)
        self.normal(f"{name}.bias", outputs)

    def norm(self, name, size):
        self.gain(f"{name}.weight", size)
        self.normal(f"{name}.bias", size)

    def convolution_and_norm(self, convolution, norm, outputs, inputs, size):
        self.kernel(convolution, outputs, inputs, size, size)
        self.norm(norm, outputs)
        self.normal(f"{norm}.running_mean", outputs)
        self.gain(f"{norm}.running_var", outputs)
        self[f"{norm}.num_batches_tracked"] = np.array(7)


def write_dinov2(folder, seed=0):
    """32 features, from 2 layers on patches of 4 pixels."""
    width, depth, patch, grid = 32, 2, 4, 5
    weights = _Weights(seed)
    weights.normal("embeddings.cls_token", 1, 1, width)
    weights.normal("embeddings.mask_token", 1, width)
    weights.normal("embeddings.position_embeddings", 1, 1 + grid**2, width)
    weights.linear("embeddings.patch_embeddings.projection", width, 3, patch, patch)
    for layer in (f"encoder.layer.{index}" for index in range(depth)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            weights.linear(f"{layer}.attention.{name}", width, width)
        weights.linear(f"{layer}.mlp.fc1", 4 * width, width)
        weights.linear(f"{layer}.mlp.fc2", width, 4 * width)
        for branch in (1, 2):
            weights.norm(f"{layer}.norm{branch}", width)
            weights.gain(f"{layer}.layer_scale{branch}.lambda1", width, middle=0.7)
    weights.norm("layernorm", width)
    config = {
        "model_type": "dinov2",
        "hidden_size": width,
        "num_hidden_layers": depth,
        "num_attention_heads": 2,
        "patch_size": patch,
        "image_size": grid * patch,
    }
    preprocessing = {"image_mean": MEAN, "image_std": STD}
    return _write(folder, weights, config=config, preprocessor_config=preprocessing)


def write_resnet(folder, seed=0):
    """32 features, from a ResNet-18 of a sixteenth of the width."""
    weights, inputs = _Weights(seed), 4
    weights.convolution_and_norm("conv1", "bn1", inputs, 3, 7)
    for stage, outputs in enumerate((4, 8, 16, 32), start=1):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            weights.convolution_and_norm(f"{block}.conv1", f"{block}.bn1", outputs, inputs, 3)
            weights.convolution_and_norm(f"{block}.conv2", f"{block}.bn2", outputs, outputs, 3)
            if inputs != outputs:
                shortcut = f"{block}.downsample"
                weights.convolution_and_norm(f"{shortcut}.0", f"{shortcut}.1", outputs, inputs, 1)
            inputs = outputs
    weights.linear("fc", 10, inputs)
    config = {"architecture": "resnet18", "pretrained_cfg": {"mean": MEAN, "std": STD}}
    return _write(folder, weights, config=config)


def _write(folder, weights, **documents):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(dict(weights), folder / "model.safetensors", metadata={"format": "pt"})
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    return folder
