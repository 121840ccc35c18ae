"""Run folders that are written rather than trained, so that a test knows what a report should say."""

import json

import numpy as np
from scripted import make_task

from decab_jax.config import load_config
from decab_jax.config.settings import resolve
from decab_jax.data.dataset import OOD
from decab_jax.evaluation.evidence import Judged, Shown, gather


def write_run(folder, config="cifar10_tin", *fields, score=50.0, names=None, log=(), **changes):
    """`changes` replace parts of the record or the results; `finished=False` leaves out the latter."""
    names = names or [f"class {k}" for k in range(10)]
    labeled, loaded = (
        list(range(100 + len(names), 100, -1)),
        load_config(config, [f"--config.{x}" for x in fields]),
    )
    counts = {"labeled_counts": labeled, "unlabeled_counts": labeled, "unknown_count": 0, "ood_count": 20}
    task = make_task(labeled, pool_size=sum(labeled) + 20, steps=resolve(loaded).run.steps)
    settings = resolve(loaded, task).to_dict()
    settings["data"] |= {
        "mean": settings["data"]["mean"] or [0.5] * 3,
        "std": settings["data"]["std"] or [0.2] * 3,
    }
    record = {
        **{"format_version": 1, **settings, "class_names": names, "counts": counts},
        "data_fingerprint": changes.get("data_fingerprint", json.dumps(settings["data"])),
        "derived": [f"data.{name}" for name in ("mean", "std") if not loaded.data[name]],
        "encoder_fingerprint": changes.get("encoder_fingerprint", ""),
        "hardware": {"devices": 1, "kind": "cpu", "dtype": "float32"},
    }
    scores = dict.fromkeys(("balanced_accuracy", "geometric_mean", "head", "medium", "tail"), score)
    results = {"step": settings["steps"], **scores, "per_class": [score] * len(names), **counts}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(record))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in log))
    if changes.get("finished", True):
        (folder / "results.json").write_text(json.dumps(results | changes.get("results", {})))
    if "evidence" in changes:
        (folder / "evidence.npz").write_bytes(changes["evidence"].to_bytes())
    return folder


def judged(truth, predicted, confidence=0.99, ood_score=0.1):
    columns = np.broadcast_arrays(np.array(truth, int), np.array(predicted, int), confidence, ood_score)
    return Judged(np.arange(len(truth)), *columns)


def make_evidence(held_out, pool=None, classes=10, paths=()):
    rng, pool = np.random.default_rng(0), pool or judged([OOD] * 20, [0] * 20)
    images = rng.integers(0, 256, (max(len(held_out.rows), len(pool.rows), classes), 8, 8, 3), np.uint8)
    features = rng.normal(size=(len(held_out.rows), 4))
    return gather(
        9, "test", Shown(held_out, images, paths), features, Shown(pool, images, paths), [1] * classes
    )


def train_line(step, accepted, acceptance=50.0, **more):
    shares = [acceptance if count else None for count in accepted]
    return {
        **{"step": step, "split": "train", "loss_labeled": 1 / step, "acceptance": acceptance},
        **{"precision": 90.0, "ood_accepted": 0.0, "accepted_per_class": accepted},
        **{"acceptance_per_class": shares, "precision_per_class": shares, **more},
    }
