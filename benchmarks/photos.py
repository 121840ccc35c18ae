"""Times and scores the `photos` commands on class folders cut to a long tail, beside logistic regression.

The photos that are not labelled are the pile, and the scores are for labelling that pile.
"""

import argparse
import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from benchmarks.records import describe_machine, markdown, write_record
from benchmarks.timing import in_a_process
from decab_jax.augment.views import Normalization
from decab_jax.config import load_config
from decab_jax.data.inputs import open_images
from decab_jax.data.splits import long_tail
from decab_jax.evaluation.batches import Batched
from decab_jax.models.encoders import ModelSpec, load_encoder
from decab_jax.training import platforms
from decab_jax.training.sharding import make_mesh

HEAD, IMBALANCE, JUNK = 26, 8, 120
_SCORES = {
    "`photos`": "photos",
    "Logistic regression": "regression",
    "On unit features": "unit_regression",
    "OOD AUROC": "ood_auroc",
}


def labeled_rows(labels: np.ndarray, seed: int) -> np.ndarray:
    """Each split has its own order of classes."""
    random, classes = np.random.RandomState(seed), np.unique(labels)
    sizes = zip(random.permutation(classes), long_tail(HEAD, IMBALANCE, len(classes)), strict=True)
    return np.concatenate([random.permutation(np.flatnonzero(labels == k))[:size] for k, size in sizes])


def lay_out(folder: Path, photos: Sequence[Path], chosen: np.ndarray, junk: np.ndarray, copies: int) -> None:
    """Copies after the first are cropped, each in its own way, so that no cache takes them for the same."""
    for row, photo in enumerate(photos):
        place = folder / "labeled" / photo.parent.name if row in chosen else folder / "pile"
        place.mkdir(parents=True, exist_ok=True)
        (place / f"{row}-0{photo.suffix}").write_bytes(photo.read_bytes())
        for copy in range(1, copies):
            with Image.open(photo) as image:
                image.crop((2 * copy, copy, *image.size)).save(place / f"{row}-{copy}{photo.suffix}")
    for number, pixels in enumerate(junk):
        Image.fromarray(pixels).save(folder / "pile" / f"junk-{number}.png")


def run_command(name: str, arguments: Sequence[str], folder: Path, cache: Path) -> dict[str, float]:
    from huggingface_hub.constants import HF_HOME  # It would follow XDG_CACHE_HOME.

    began, environment = time.perf_counter(), {**os.environ, "HF_HOME": HF_HOME, "XDG_CACHE_HOME": str(cache)}
    command = [sys.executable, "-m", f"decab_jax.{name}", *arguments]
    with subprocess.Popen(command, cwd=folder, env=environment) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    return {f"{name}_seconds": time.perf_counter() - began, f"{name}_peak_bytes": 1024 * usage.ru_maxrss}


def run_photos(folder: Path, cache: Path, flags: Sequence[str], labels: np.ndarray) -> dict[str, Any]:
    sources = ("--config.data.train=labeled/", "--config.data.unlabeled=pile/")
    costs = run_command("main", ["--config", "photos", "--workdir", "run", *sources, *flags], folder, cache)
    costs |= run_command("predict", ["--model", "run", "--images", "pile"], folder, cache)
    with (folder / "predictions.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    is_junk = [row["path"].startswith("junk") for row in rows]
    real = [row for row, junk in zip(rows, is_junk, strict=True) if not junk]
    truth = [labels[int(row["path"].partition("-")[0])] for row in real]
    scores = {"photos": 100 * balanced_accuracy_score(truth, [row["label"] for row in real])}
    if any(is_junk):
        scores["ood_auroc"] = 100 * roc_auc_score(is_junk, [float(row["ood_score"]) for row in rows])
    return scores | costs


def encode(photos: Sequence[Path], flags: Sequence[str]) -> np.ndarray:
    config = load_config("photos", flags)
    encoder, size = (
        load_encoder(ModelSpec(pretrained=config.model.pretrained), np.float32),
        config.data.image_size,
    )
    normalize = Normalization(encoder.mean, encoder.std)
    apply = jax.jit(lambda variables, images: encoder.module.apply(variables, normalize(images), False))
    batched = Batched(encoder.variables, make_mesh(platforms.local_devices()), (size, size))
    return np.concatenate([batched(apply, chunk.images) for chunk in open_images(photos, size, size)])


def regressions(features: np.ndarray, labels: np.ndarray, chosen: np.ndarray) -> dict[str, float]:
    """Class-balanced, on every labelled photo. Unit length amounts to far stronger regularisation."""
    rest, scores = np.setdiff1d(np.arange(len(labels)), chosen), {}
    unit = features / np.linalg.norm(features, axis=-1, keepdims=True)
    for name, rows in (("regression", features), ("unit_regression", unit)):
        fitted = LogisticRegression(class_weight="balanced", max_iter=1000).fit(rows[chosen], labels[chosen])
        scores[name] = 100 * balanced_accuracy_score(labels[rest], fitted.predict(rows[rest]))
    return scores


def table(results: Sequence[Mapping[str, Any]]) -> str:
    rows = []
    for junk in dict.fromkeys(result["junk"] for result in results):
        first, *_ = runs = [result for result in results if result["junk"] == junk]
        row = {"Junk": str(junk), "Splits": str(len(runs))}
        row |= {title: _cell([run[key] for run in runs]) for title, key in _SCORES.items() if key in first}
        for name in ("main", "predict"):
            row[f"First `{name}`, s"] = f"{first[f'{name}_seconds']:.0f}"
            row[f"`{name}`, GiB"] = f"{first[f'{name}_peak_bytes'] / 2**30:.1f}"
        rows.append(row)
    return markdown(rows)


def _cell(values: Sequence[float]) -> str:
    return f"{statistics.mean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if values[1:] else "")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="--config.FIELD=VALUE applies to every run.", allow_abbrev=False
    )
    parser.add_argument("--photos", type=Path, required=True, help="a folder of class folders of JPEGs")
    parser.add_argument("--junk", help=f"images, of which {JUNK} join the pile in a second set of runs")
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--copies", type=int, default=1, help="of each photo, to see how the cost grows")
    parser.add_argument("--output", type=Path, required=True, help="a JSON file; the table goes beside it")
    options, flags = parser.parse_known_args()
    photos = sorted(options.photos.resolve().glob("*/*.jpg"))
    labels, piles = np.array([photo.parent.name for photo in photos]), [np.empty(0)]
    if options.junk:
        piles.append(next(iter(open_images(options.junk, 128, 128))).images[:JUNK])
    features, results = in_a_process(encode, photos, flags), []
    for junk in piles:
        # The first split starts with empty caches, but for the downloaded encoder.
        with tempfile.TemporaryDirectory() as cache:
            for seed in range(options.splits):
                chosen = labeled_rows(labels, seed)
                with tempfile.TemporaryDirectory() as folder:
                    lay_out(Path(folder), photos, chosen, junk, options.copies)
                    found = run_photos(Path(folder), Path(cache), flags, labels)
                results.append(
                    {"split": seed, "junk": len(junk), **found, **regressions(features, labels, chosen)}
                )
                sizes = {"photos": len(photos), "labeled": len(chosen), "copies": options.copies}
                record = {**describe_machine(), **sizes, "overrides": flags, "results": results}
                write_record(options.output, record, table(results))
    print(table(results))


if __name__ == "__main__":
    main()
