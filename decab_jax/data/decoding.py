"""One image as a viewer shows it: upright, in sRGB, and white where it is transparent."""

import contextlib
import functools
import io
import os
import stat
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms

from decab_jax.data.images import fit

# A JPEG is decoded at a fraction of its size, so it can be larger. Pillow itself stops at 179 million.
MOST_JPEG_PIXELS, MOST_PIXELS = 175_000_000, 80_000_000

# Raster formats only: Pillow would hand PostScript to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "JPEG2000", "PPM")
_RAW_SUFFIXES = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw"}
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".avif", ".jp2", ".j2k", ".pbm", ".pgm", ".ppm", ".pnm"),
    # These are not read, but their owner would miss them.
    *(".heic", ".heif", ".hif", ".jxl", ".svg", ".eps", ".psd", ".tga", ".exr", ".dcm", *_RAW_SUFFIXES),
}
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# However many threads there are, only two hold an image of more than this.
_LARGE_PIXELS, _large_images = 2**24, threading.Semaphore(2)
_loading = threading.Lock()

# Flawed EXIF is common and harmless, and the limits above do the other warning's job. These filters are for
# good, since threads cannot each have their own; a program's own filters come first.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin", append=True)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, append=True)

type Shape = tuple[int, int] | None  # Height and width, or None to leave them as they are.


class UnreadableError(Exception):
    """The message says why, without naming the file."""


class OversizedError(UnreadableError):
    """Decoding it would take too much memory."""


class _UnsupportedError(UnreadableError):
    """An image, in a format that is not read."""


def decode_file(path: str, shape: Shape) -> np.ndarray:
    """(H, W, 3) uint8. An animation gives its first frame."""
    with _explained(), _opened(path) as image:
        # A progressive JPEG's coefficients are held at full size, whatever the draft.
        held = image.width * image.height if image.info.get("progressive") else 0
        if shape:
            # Twice the target leaves the resizing enough to average over. Square, since it may yet be turned.
            image.draft(None, (2 * max(shape),) * 2)
        is_large = max(held, image.width * image.height) > _LARGE_PIXELS
        with _large_images if is_large else contextlib.nullcontext():
            image.load()
            return _shown(image, shape)


def decode_image(image: Image.Image, shape: Shape) -> np.ndarray:
    """The same for a caller's own image, which is left as it is."""
    with _explained():
        with _loading:  # One image may be in a list twice.
            image.load()
        return _shown(image, shape)


def check_header(path: str) -> None:
    """Raises what decoding would, as far as the header tells."""
    with _explained(), warnings.catch_warnings(action="ignore"), _opened(path):
        pass


def check_size(image: Image.Image) -> None:
    if image.width * image.height > (MOST_JPEG_PIXELS if image.format in ("JPEG", "MPO") else MOST_PIXELS):
        raise _oversized(f"{image.width}×{image.height}")


def has_image_suffix(name: str) -> bool:
    return Path(name).suffix.lower() in _SUFFIXES


def is_image(path: str) -> bool:
    """Whether it is meant as one, by its suffix or else by its contents. It may still be unreadable."""
    if has_image_suffix(path):
        return True
    try:
        check_header(path)
    except (OversizedError, _UnsupportedError):
        return True
    except UnreadableError as error:
        # Text can begin as a BMP or a PPM does, so a broken header proves nothing.
        return isinstance(error.__cause__, PermissionError)
    return True


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (UnreadableError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise _oversized("too many") from error
    except Exception as error:  # Pillow's parsers raise errors of every kind on damaged files.
        raise UnreadableError(getattr(error, "strerror", None) or str(error) or repr(error)) from error


def _oversized(count: str) -> OversizedError:
    return OversizedError(
        f"it is too large, with {count} pixels: the limit is {MOST_JPEG_PIXELS // 10**6} megapixels "
        f"for a JPEG and {MOST_PIXELS // 10**6} for other formats, so shrink or remove it"
    )


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    kind = Path(path).stat().st_mode
    if stat.S_ISDIR(kind):
        os.scandir(path).close()  # For the reason, if it is one that could not be searched.
    if not stat.S_ISREG(kind):
        raise UnreadableError("it is not a file")
    with Path(path).open("rb") as file, _identified(file) as image:
        # Pillow would take most of these for a TIFF, and decode the thumbnail.
        if image.format == "TIFF" and Path(path).suffix.lower() in _RAW_SUFFIXES:
            raise _UnsupportedError("camera RAW files are not read; export it as a JPEG")
        check_size(image)
        yield image


def _identified(file: BinaryIO) -> Image.Image:
    start = file.read(12)
    file.seek(0)
    try:
        return Image.open(file, formats=_FORMATS)
    except (Image.UnidentifiedImageError, SyntaxError) as error:
        if start[4:] in _HEIC_BRANDS:
            raise _UnsupportedError("HEIC is not read; export it as a JPEG") from error
        formats = "JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF, JPEG 2000 or PPM"
        raise UnreadableError(f"it is damaged, or not {formats}" if start else "the file is empty") from error


def _shown(image: Image.Image, shape: Shape) -> np.ndarray:
    profile, turn = image.info.get("icc_profile"), _turn(image)
    image = _opaque(_eight_bits(image))
    if turn is not None:
        image = image.transpose(turn)
    if shape:
        image = fit(image, *shape)
    # Last, where the pixels are fewest.
    transform = _to_srgb(profile, image.mode) if isinstance(profile, bytes) else None
    return np.asarray(transform.apply(image) if transform else image.convert("RGB"))


def _turn(image: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` also rewrites the EXIF, and fails on flaws in tags that do not matter."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return None


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deeper pixels rather than scale them."""
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise UnreadableError("its pixels have no fixed range; save it as a PNG")
    return image


def _opaque(image: Image.Image) -> Image.Image:
    """In RGB, or in CMYK, whose profile has yet to be applied."""
    if not image.has_transparency_data:
        return image if image.mode in ("RGB", "CMYK") else image.convert("RGB")
    layer, page = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page


@functools.lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a profile that is damaged or is for another mode."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source).startswith("sRGB"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
