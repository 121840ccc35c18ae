"""DINOv2's vision transformer (Oquab et al., 2023): pre-norm blocks whose branches have learnt gains."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from decab_jax.errors import InputError
from decab_jax.models import bicubic


class Dinov2(nn.Module):
    """Maps (N, H, W, 3) images of any size to the normalised class token, (N, width) in float32.

    Matrix products take their operands in `dtype`. The residual stream, where a few large channels would
    swamp small updates, is float32, as are the norms, the softmax and the parameters.
    """

    width: int
    depth: int
    heads: int
    hidden: int  # Of each block's MLP.
    patch: int
    grid: int  # Patches along a side of the square on which positions were learnt.
    epsilon: float = 1e-6
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = self._embed(images)
        for index in range(self.depth):
            queries = 1 if index == self.depth - 1 else x.shape[1]  # Only the class token is read at the end.
            x = _Block(self.heads, self.hidden, self.epsilon, self.dtype, name=f"block{index}")(x, queries)
        return nn.LayerNorm(self.epsilon, name="norm")(x[:, 0])

    def _embed(self, images: jax.Array) -> jax.Array:
        normal = nn.initializers.normal(0.02)
        token = self.param("class_token", normal, (1, 1, self.width))
        token = token + self.param("class_position", normal, (1, 1, self.width))
        positions = self.param("positions", normal, (self.grid, self.grid, self.width))
        x = _dense(_patches(images, self.patch), self.width, self.dtype, "patches")
        count, rows, columns, _ = x.shape
        x = (x + bicubic.resize(positions, rows, columns)[None]).reshape(count, rows * columns, self.width)
        return jnp.concatenate([jnp.broadcast_to(token, (count, 1, self.width)), x], axis=1)


class _Block(nn.Module):
    heads: int
    hidden: int
    epsilon: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array, queries: int) -> jax.Array:
        """The first `queries` tokens of (N, T, width), after they have attended to all T."""
        width = x.shape[-1]
        y = nn.LayerNorm(self.epsilon, name="attention_norm")(x)
        query = _dense(y[:, :queries], width, self.dtype, "query")
        key, value = (_dense(y, width, self.dtype, name) for name in ("key", "value"))
        y = _dense(_attend(query, key, value, self.heads), width, self.dtype, "output")
        x = x[:, :queries] + y * self.param("attention_gain", nn.initializers.ones, (width,))[None, None]
        y = _dense(nn.LayerNorm(self.epsilon, name="mlp_norm")(x), self.hidden, self.dtype, "expand")
        y = _dense(_gelu(y.astype(jnp.float32)), width, self.dtype, "reduce")
        return x + y * self.param("mlp_gain", nn.initializers.ones, (width,))[None, None]


def _patches(images: jax.Array, size: int) -> jax.Array:
    """(N, rows, columns, size² · C). As in a strided convolution, the last rows and columns may go unused."""
    count, height, width, channels = images.shape
    if min(height, width) < size:
        raise InputError(f"DINOv2 needs images of at least {size}×{size} pixels, not {height}×{width}")
    rows, columns = height // size, width // size
    tiles = images[:, : rows * size, : columns * size].reshape(count, rows, size, columns, size * channels)
    return tiles.swapaxes(2, 3).reshape(count, rows, columns, size * size * channels)


def _attend(query: jax.Array, key: jax.Array, value: jax.Array, heads: int) -> jax.Array:
    """Heads before tokens, which a CPU runs faster than `jax.nn.dot_product_attention`'s layout."""
    size, precision = query.shape[2] // heads, _precision(query.dtype)
    q, k, v = (x.reshape(*x.shape[:2], heads, size).swapaxes(1, 2) for x in (query * size**-0.5, key, value))
    logits = jnp.matmul(q, k.swapaxes(2, 3), precision=precision, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(logits).astype(v.dtype)
    return jnp.matmul(weights, v, precision=precision).swapaxes(1, 2).reshape(query.shape)


def _gelu(x: jax.Array) -> jax.Array:
    """The exact one. `jax.nn.gelu` takes it from erfc, at twice the cost on a CPU."""
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


def _dense(x: jax.Array, outputs: int, dtype: DTypeLike, name: str) -> jax.Array:
    return nn.Dense(outputs, dtype=dtype, precision=_precision(dtype), name=name)(x)


def _precision(dtype: DTypeLike) -> jax.lax.Precision | None:
    """Accelerators otherwise round float32 operands to fewer bits."""
    return jax.lax.Precision.HIGHEST if jnp.dtype(dtype) == jnp.float32 else None
