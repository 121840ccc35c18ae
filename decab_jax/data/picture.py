"""One image that a setting names."""

import numpy as np
from PIL import Image, ImageColor

from decab_jax.data.decoding import UnreadableError, decode_file
from decab_jax.errors import InputError, require
from decab_jax.paths import expand_home


def read_picture(field: str, text: str, height: int, width: int) -> np.ndarray:
    """(H, W, 3) uint8, from a colour or else an image file, which is cropped and resized to fit."""
    try:
        colour = ImageColor.getrgb(text.strip())
    except ValueError:
        return _read_file(field, text, height, width)
    # An opacity of 1 is full in CSS and next to none in Pillow.
    require(colour[3:] in ((), (255,)), field, text, "a colour without an opacity")
    return np.asarray(Image.new("RGB", (width, height), colour[:3]))


def _read_file(field: str, text: str, height: int, width: int) -> np.ndarray:
    try:
        return decode_file(str(expand_home(text)), (height, width))
    except UnreadableError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            colours = "white, #808080 or rgb(128, 128, 128)"
            raise InputError(f"{field} ({text}) is neither a file nor a colour, such as {colours}") from error
        raise InputError(f"{field} ({text}) cannot be read as an image: {error}") from error
