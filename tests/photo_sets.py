"""Small folders of photos that a tiny pretrained encoder can tell apart."""

import numpy as np
from PIL import Image

COLOURS = {"apple": (200, 40, 40), "leaf": (40, 200, 40), "sky": (40, 40, 200)}
# Flags that shrink `photos` to moments.
SMALL = {"data.image_size": 16, "steps": 60, "labeled_batch": 8, "unlabeled_batch": 8}


def pictures(colour, count, rng, shape=(16, 16)):
    return (np.array(colour) + rng.integers(-30, 30, (count, *shape, 3))).astype(np.uint8)


def junk(count, rng):
    return pictures((215, 215, 215), count, rng)


def save(images, folder, prefix=""):
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{prefix}{number}.png")


def write_photos(root):
    """`labeled` with a long tail, a `pile`, `junk`, and `new` photos whose folders give their class."""
    rng = np.random.default_rng(0)
    for (name, colour), count in zip(COLOURS.items(), (15, 6, 2), strict=True):
        save(pictures(colour, count, rng, (20, 30)), root / "labeled" / name)
        save(pictures(colour, 8, rng), root / "pile" / "2026", name)
        save(pictures(colour, 3, rng, (40, 24)), root / "new" / name)
    save(junk(6, rng), root / "junk")
    return root


def flags(fields):
    return [f"--config.{name}={value}" for name, value in fields.items()]
