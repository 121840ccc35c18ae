"""Encoders with published weights, from the Hugging Face hub or a folder in its layout."""

from decab_jax.models.pretrained.architectures import build_encoder
from decab_jax.models.pretrained.loading import Pretrained, load_pretrained

__all__ = ["Pretrained", "build_encoder", "load_pretrained"]
