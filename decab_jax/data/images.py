"""Images in the one form that the rest of the library takes."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from decab_jax.data.stored import Images, in_chunks
from decab_jax.errors import InputError


class ImageSet(NamedTuple):
    images: Images
    labels: np.ndarray | None = None  # (N,) integers or strings
    label_names: tuple[str, ...] = ()  # Of the integers 0, 1, …, where the source has them.
    digests: np.ndarray | None = None  # (N,) uint64, equal for identical images.
    paths: np.ndarray | None = None  # (N,) of their files, where they have any.

    @property
    def is_own(self) -> bool:
        """Whether it is from a folder, a CSV or Python, rather than from a prepared data set."""
        return self.digests is not None


class Chunk(NamedTuple):
    """Consecutive images of a source, as it is decoded."""

    images: np.ndarray
    labels: np.ndarray | None = None


def check_layout(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype != np.uint8:
        raise InputError(f"images must be uint8, from 0 to 255, not {dtype}")
    if len(shape) < 3 or shape[3:] not in ((), (1,), (3,)):
        raise InputError(f"images must have shape (N, H, W, 3), (N, H, W, 1) or (N, H, W), not {shape}")
    if 0 in shape:
        raise InputError("there are no images")


def to_rgb(images: np.ndarray, size: int) -> np.ndarray:
    """(N, H, W, 3) from grey or RGB uint8 images, cropped and resized to a square unless `size` is 0."""
    check_layout(images.shape, images.dtype)
    if images.ndim == 3:
        images = images[..., None]
    if images.shape[-1] == 1:
        images = images.repeat(3, axis=-1)
    if size and images.shape[1:3] != (size, size):
        return np.stack([np.asarray(fit(to_pil(image), size, size)) for image in images])
    return images


def to_pil(image: np.ndarray) -> Image.Image:
    return Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)


def fit(image: Image.Image, height: int, width: int) -> Image.Image:
    """Cropped about its centre, and resized."""
    return ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)


def mixed_sizes(name: str, shape: tuple[int, ...], others: tuple[int, ...]) -> InputError:
    return InputError(
        f"the images differ in size ({name} is {shape[1]}×{shape[0]}, and another {others[1]}×{others[0]}): "
        "set data.image_size"
    )


def channel_statistics(images: Images) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and standard deviation, on a scale of 0 to 1."""
    # Histograms of chunks, since a float copy of a large set would not fit in memory.
    counts = np.zeros((3, 256))
    for chunk in in_chunks(images):
        counts += np.reshape(Image.fromarray(chunk.reshape(-1, *chunk.shape[2:])).histogram(), (3, 256))
    levels, weights = np.arange(256) / 255, counts / math.prod(images.shape[:-1])
    mean = weights @ levels
    std = np.sqrt(np.sum(weights * (levels - mean[:, None]) ** 2, axis=-1))
    # The floor keeps a constant channel finite.
    return tuple(mean.round(4).tolist()), tuple(np.maximum(std, 1e-3).round(4).tolist())
