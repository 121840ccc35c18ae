"""Makes an encoder of a user's own Flax module, Linen or NNX."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from decab_jax.errors import InputError
from decab_jax.models.encoders import COLLECTIONS, Encoder

# What Flax modules call the switch, and its value in training.
_SWITCHES = {
    **{"train": True, "training": True, "is_training": True},
    **{"deterministic": False, "use_running_average": False},
}


def own_encoder(module: Any, variables: Mapping[str, Any] | None = None) -> Encoder:
    """`variables` are trained ones, for a Linen module. An NNX module holds its own."""
    if isinstance(module, nn.Module):
        wrapped = None if variables is None else {name: {"own": tree} for name, tree in variables.items()}
        fields = re.sub(r" at 0x\w+", "", repr(module))
        return Encoder(
            _FromLinen(module), None, _checked(wrapped), description=fields, is_pretrained=bool(wrapped)
        )
    from flax import nnx  # Slow to import.

    if not isinstance(module, nnx.Module) or variables is not None:
        raise InputError(
            "an encoder must be a Flax Linen module, with or without variables, or an NNX module without, "
            f"not {type(module).__name__}"
        )
    return Encoder(_FromNNX(module), None, _nnx_variables(module), description=type(module).__name__)


def _checked(variables: Any) -> Any:
    if variables is not None and not set(variables) <= set(COLLECTIONS):
        raise InputError(f"variables must hold {' and '.join(COLLECTIONS)} alone, not {list(variables)}")
    return jax.device_get(nn.meta.unbox(nn.FrozenDict(variables).unfreeze())) if variables else variables


class _FromLinen(nn.Module):
    own: nn.Module

    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        return _pooled(self.own(images, **_switches(self.own, train)))


class _FromNNX(nn.Module):
    own: Any

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        from flax import nnx

        first, module = _nnx_variables(self.own), nnx.clone(self.own)
        params = self.param("own", lambda _: first["params"]["own"])
        stats = self.variable("batch_stats", "own", lambda: first["batch_stats"]["own"])
        for name, variable in _nnx_named(module, (nnx.Param, nnx.BatchStat)).items():
            variable.set_value({**params, **stats.value}[name])
        if not train:
            module.eval()
            return _pooled(module(images, **_switches(module, train)))
        module.train()
        for variable in _nnx_named(module, nnx.RngKey).values():
            variable.set_value(self.make_rng("dropout"))
        features = module(images, **_switches(module, train))
        stats.value = {name: stat.get_value() for name, stat in _nnx_named(module, nnx.BatchStat).items()}
        return _pooled(features)


def _nnx_variables(module: Any) -> dict[str, Any]:
    from flax import nnx

    return {
        collection: {"own": {name: held.get_value() for name, held in _nnx_named(module, kind).items()}}
        for collection, kind in zip(COLLECTIONS, (nnx.Param, nnx.BatchStat), strict=True)
    }


def _nnx_named(module: Any, kinds: Any) -> dict[str, Any]:
    from flax import nnx

    return {
        ".".join(map(str, path)): node for path, node in nnx.iter_graph(module) if isinstance(node, kinds)
    }


def _switches(module: Any, train: bool) -> dict[str, bool]:
    accepted = inspect.signature(module.__call__).parameters
    return {name: train == in_training for name, in_training in _SWITCHES.items() if name in accepted}


def _pooled(features: Any) -> jax.Array:
    """A map or a sequence of features is averaged."""
    if not isinstance(features, jax.Array) or features.ndim < 2:
        raise InputError("the encoder must return one array of features, (N, D) or (N, …, D)")
    return features.astype(jnp.float32).mean(axis=tuple(range(1, features.ndim - 1)))
