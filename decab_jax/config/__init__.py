"""Configs: the defaults, the papers' protocols, and loading with overrides."""

from decab_jax.config.loading import load_config
from decab_jax.config.protocols import decab_protocol, lla_protocol
from decab_jax.config.settings import add_method, default_config, set_encoder

__all__ = ["add_method", "decab_protocol", "default_config", "lla_protocol", "load_config", "set_encoder"]
