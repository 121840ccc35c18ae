"""Every encoder exports with a free batch size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny_pretrained

from decab_jax.models.network import Network
from decab_jax.models.pretrained import build_encoder, load_pretrained
from decab_jax.models.resnet import ResNet
from decab_jax.models.wide_resnet import WideResNet

IMAGES = np.random.default_rng(0).normal(size=(16, 18, 13, 3)).astype(np.float32)


def make(kind, dtype, folder):
    """An encoder and its variables. Each convolutional one is wide enough somewhere for Winograd's route."""
    if kind in ("write_dinov2", "write_resnet"):
        pretrained = load_pretrained(str(getattr(tiny_pretrained, kind)(folder)))
        return build_encoder(pretrained.architecture, dtype), pretrained.variables
    encoder = WideResNet(10, 0.5, dtype=dtype) if kind == "wide" else ResNet((1, 1), 32, dtype=dtype)
    return encoder, jax.jit(encoder.init, static_argnums=2)(jax.random.key(0), IMAGES, False)


@pytest.mark.parametrize("kind", ["wide", "bottleneck", "write_dinov2", "write_resnet"])
@pytest.mark.parametrize(
    ("dtype", "sizes", "tolerance"), [(jnp.float32, (1, 3, 16), 1e-4), (jnp.bfloat16, (3,), 0.05)]
)
def test_an_exported_encoder_takes_any_batch(tmp_path, kind, dtype, sizes, tolerance):
    encoder, variables = make(kind, dtype, tmp_path)
    variables = {collection: {"encoder": tree} for collection, tree in variables.items()}

    @jax.jit
    def encode(images):
        return Network(encoder, {}).apply(variables, images, train=False, method="encode")[0]

    free = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *IMAGES.shape[1:]), jnp.float32)
    exported = jax.export.export(encode, platforms=("cpu", "cuda", "tpu"))(free)
    restored, expected = jax.export.deserialize(exported.serialize()), np.asarray(encode(IMAGES))
    for size in sizes:
        found = restored.call(IMAGES[:size])
        np.testing.assert_allclose(found, expected[:size], atol=tolerance * expected.std(), strict=True)
