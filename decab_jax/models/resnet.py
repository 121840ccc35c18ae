"""ResNets (He et al., 2016), by default ResNet-50 for small images, as in CoSSL: a 3×3 stem, no pooling."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from decab_jax.models.batch_norm import NormActivation
from decab_jax.models.convolution import Conv

_EXPANSION = 4
_RELU, _LINEAR = 0.0, 1.0  # As slopes of a leaky ReLU.


class ResNet(nn.Module):
    """Maps (N, H, W, 3) images to float32 features, (N, 2048) at the defaults, which are ResNet-50's.

    Activations are held in `dtype`; parameters and BatchNorm statistics are always float32.
    """

    blocks: tuple[int, ...] = (3, 4, 6, 3)  # In each stage.
    channels: int = 64  # Of the stem and the first stage's 3×3 layers. Each later stage doubles them.
    stem_stride: int = 1
    dtype: DTypeLike = jnp.float32
    bottleneck: bool = True  # Otherwise a block is two 3×3 layers, as in ResNet-18 and ResNet-34.
    stem_size: int = 3
    stem_pooling: bool = False

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = images.astype(self.dtype)
        x = _Layer(self.channels, self.stem_size, self.stem_stride, name="stem")(x, train)
        if self.stem_pooling:
            x = _max_pool(x)
        block = _Bottleneck if self.bottleneck else _Basic
        for stage, count in enumerate(self.blocks):
            for index in range(count):
                stride = 2 if stage > 0 and index == 0 else 1
                x = block(self.channels * 2**stage, stride, name=f"stage{stage}_block{index}")(x, train)
        return x.mean(axis=(1, 2), dtype=jnp.float32)


class _Bottleneck(nn.Module):
    channels: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        outputs = _EXPANSION * self.channels
        residual = _Layer(self.channels, 1, name="reduce")(x, train)
        residual = _Layer(self.channels, 3, self.stride, name="spatial")(residual, train)
        residual = _Layer(outputs, 1, slope=_LINEAR, name="expand")(residual, train)
        return _merge(x, residual, self.stride, train)


class _Basic(nn.Module):
    channels: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        residual = _Layer(self.channels, 3, self.stride, name="first")(x, train)
        residual = _Layer(self.channels, 3, slope=_LINEAR, name="second")(residual, train)
        return _merge(x, residual, self.stride, train)


def _merge(x: jax.Array, residual: jax.Array, stride: int, train: bool) -> jax.Array:
    if x.shape != residual.shape:
        x = _Layer(residual.shape[-1], 1, stride, _LINEAR, name="shortcut")(x, train)
    return nn.relu(x + residual)


def _max_pool(x: jax.Array) -> jax.Array:
    return nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))


class _Layer(nn.Module):
    """Convolution, BatchNorm and activation."""

    channels: int
    size: int
    stride: int = 1
    slope: float = _RELU

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = Conv(self.channels, self.size, self.stride, name="conv")(x)
        return NormActivation(self.slope, name="norm")(x, train)
