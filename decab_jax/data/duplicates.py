"""Recognises images whose pixels are identical."""

import hashlib

import numpy as np

from decab_jax.data.images import ImageSet
from decab_jax.data.stored import Images, in_chunks


def digest(contents: bytes) -> int:
    return int.from_bytes(hashlib.sha256(contents).digest()[:8])


def digest_each(images: Images) -> np.ndarray:
    return np.array([digest(image.tobytes()) for chunk in in_chunks(images) for image in chunk], np.uint64)


def digests_of(source: ImageSet) -> np.ndarray:
    return digest_each(source.images) if source.digests is None else source.digests


def has_twin(digests: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which labelled images have a labelled copy."""
    distinct, counts = np.unique(digests[labels >= 0], return_counts=True)
    return (labels >= 0) & np.isin(digests, distinct[counts > 1])


def is_disputed(digests: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which labelled images have a copy in another class."""
    pairs = np.unique(np.stack([digests, labels.astype(np.uint64)])[:, labels >= 0], axis=1)
    distinct, counts = np.unique(pairs[0], return_counts=True)
    return (labels >= 0) & np.isin(digests, distinct[counts > 1])
