"""Measures how long photos take to load, and in how much memory, as their number grows.

The temporary folder needs room for the copies, and 150 kB for each of them in the cache.
"""

import argparse
import contextlib
import io
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.records import describe_machine, markdown, write_record
from benchmarks.timing import in_a_process, peak_host_bytes, seconds
from decab_jax.data.dataset import load_dataset
from decab_jax.data.listing import Listing, list_classes
from decab_jax.data.spec import DataSpec

_SIZE, _PHONE_SIZE = 224, (4032, 3024)
_STAGES = {"cold": "First", "warm": "Again", "changed": "One file changed"}


def write_copies(photos: Listing, folder: Path, times: int) -> None:
    """Separate files, each of which must be decoded, under the same class folders."""
    for name, path in zip(photos.names, photos.paths, strict=True):
        target, contents = folder / name, Path(path).read_bytes()
        target.parent.mkdir(parents=True, exist_ok=True)
        for copy in range(times):
            # Decoders ignore what follows the image.
            target.with_name(f"{copy}_{target.name}").write_bytes(contents + str(copy).encode())


def write_phone_photos(photos: Listing, folder: Path, count: int) -> None:
    """Enlarged, with noise, which gives them the detail and the file size of a sensor's output."""
    generator = np.random.default_rng(0)
    for number in range(count):
        with Image.open(photos.paths[number * len(photos.paths) // count]) as photo:
            pixels = np.asarray(photo.convert("RGB").resize(_PHONE_SIZE))
        noisy = np.minimum(pixels, 239) + generator.integers(0, 17, (*pixels.shape[:2], 1), np.uint8)
        (folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(noisy).save(folder / f"{number % 2}/{number}.jpg", quality=92)


def measure_load(folder: Path, cache: Path) -> dict[str, float]:
    os.environ["XDG_CACHE_HOME"] = str(cache)
    with contextlib.redirect_stderr(io.StringIO()):
        took = seconds(lambda: load_dataset(DataSpec(train=str(folder), image_size=_SIZE)))
    return {"seconds": took, "peak_bytes": peak_host_bytes()}


def measure(scratch: Path) -> dict[str, Any]:
    """Of the images in `scratch / "photos"`."""
    files = [Path(path) for path in list_classes(scratch / "photos").paths]
    result: dict[str, Any] = {"images": len(files), "file_bytes": sum(x.stat().st_size for x in files)}
    for stage in _STAGES:
        if stage == "changed":
            files[0].write_bytes(files[-1].read_bytes())
        result[stage] = in_a_process(measure_load, scratch / "photos", scratch / "cache")
    return result


def _row(result: dict[str, Any]) -> dict[str, str]:
    return {
        "Photos": result["photos"],
        "Images": f"{result['images']:,}",
        "Files, MB": f"{result['file_bytes'] / 1e6:,.0f}",
        **{f"{title}, s": f"{result[stage]['seconds']:.2f}" for stage, title in _STAGES.items()},
        "Peak MiB of the three": ", ".join(f"{result[x]['peak_bytes'] / 2**20:.0f}" for x in _STAGES),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="a folder of class folders")
    parser.add_argument("--times", nargs="+", type=int, default=[1, 10, 100])
    parser.add_argument("--phone-photos", type=int, default=20, help="how many of 12 megapixels")
    parser.add_argument("--output", type=Path, required=True, help="a JSON file; the table goes beside it")
    options, results = parser.parse_args(), []
    photos = list_classes(options.photos)
    sets = [(f"{times}×", write_copies, times) for times in options.times]
    for title, write, amount in [*sets, ("12 megapixels", write_phone_photos, options.phone_photos)]:
        with tempfile.TemporaryDirectory() as scratch:
            if amount:
                in_a_process(write, photos, Path(scratch) / "photos", amount)
                results.append({"photos": title, **measure(Path(scratch))})
    table = markdown([_row(result) for result in results])
    write_record(options.output, {**describe_machine(), "image_size": _SIZE, "results": results}, table)
    print(table)


if __name__ == "__main__":
    main()
