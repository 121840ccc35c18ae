"""The real trainer around an encoder, views and data that compile in moments."""

import contextlib
import functools
import math

import flax.linen as nn
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from decab_jax import experiment
from decab_jax.augment import views
from decab_jax.data import sampling
from decab_jax.models import encoders
from decab_jax.models.batch_norm import NormActivation
from decab_jax.training import platforms
from decab_jax.training.sharding import replicated
from decab_jax.training.state import Keys, init_state
from decab_jax.training.stepper import Stepper

_QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}


@functools.cache
def quick_options():
    """Those that this version of XLA knows."""
    known = {}
    for name, value in _QUICK.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(jnp.negative).lower(1.0).compile({name: value})
            known[name] = value
    return known


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = nn.Conv(8, (2, 2), padding="VALID", use_bias=False)(images)
        return NormActivation(slope=0.1)(x, train).mean(axis=(1, 2))


def _reshifted(image, draws, spec, normalize):
    return views.weak_view(image, draws[1:], spec, normalize) + draws[2, 0] - 0.5


def _fold_in(key, data):
    return sampling._hash(key * jnp.uint32(0x9E3779B1) + jnp.asarray(data, jnp.uint32) + jnp.uint32(1))


def _bits(key, width, shape):
    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32)
    return _fold_in(~key, counter).reshape(shape).astype(f"uint{width}")


# Threefry, JAX's own generator, would take most of the time spent compiling.
_GENERATOR = jax.extend.random.define_prng_impl(
    key_shape=(1,),
    seed=lambda seed: seed.astype(jnp.uint32)[None],
    split=lambda key, shape: _bits(key ^ jnp.uint32(0x5BD1E995), 32, (*shape, 1)),
    random_bits=_bits,
    fold_in=_fold_in,
)


def _keys(seed):
    return Keys(*jax.random.split(jax.random.key(seed, impl=_GENERATOR), len(Keys._fields)))


def shrink(monkeypatch):
    monkeypatch.setattr(Keys, "from_seed", _keys)
    monkeypatch.setattr(encoders, "make_encoder", lambda spec, dtype: Encoder())
    monkeypatch.setitem(views._STRONG_VIEWS, "fixmatch", _reshifted)
    monkeypatch.setitem(views._OTHER_VIEWS, "jitter", _reshifted)
    monkeypatch.setattr(sampling, "_ROUNDS", 2)
    monkeypatch.setattr(platforms, "compiler_options", lambda mesh: quick_options())


class Trainer:
    """Takes and returns states on the host, and keeps the programs that it compiles."""

    def __init__(self, config, devices=1, steps_per_call=1):
        self.experiment = made = experiment.prepare(config, jax.devices("cpu")[:devices])
        self.learner, self.method = made.learner, made.learner.predictor.method
        self.stepper = Stepper(made.learner, made.mesh, made.feed(), steps_per_call)

    def first_state(self):
        init = jax.jit(functools.partial(init_state, self.learner), compiler_options=quick_options())
        return on_host(init(np.uint32(0), self.experiment.dataset.labels))

    def place(self, state):
        return jax.device_put(on_host(state), replicated(self.experiment.mesh))

    def advance(self, state, count=1):
        """The state and the totals."""
        placed = self.place(state)
        with jax.transfer_guard("disallow"):
            stretch = self.stepper.advance(placed, count)
        return on_host((stretch.state, stretch.totals))


def on_host(tree):
    return jax.tree.map(np.array, tree)


def assert_trees_equal(first, second):
    assert_trees_close(first, second, rtol=0, atol=0)


def assert_trees_close(first, second, **tolerances):
    def compare(path, a, b):
        np.testing.assert_allclose(a, b, equal_nan=False, err_msg=jax.tree_util.keystr(path), **tolerances)

    jax.tree.map_with_path(compare, first, second)
