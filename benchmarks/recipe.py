"""Compares our recipe with the best published methods, most informative runs first.

The record is rewritten after every run, and the same command goes on from there.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.records import describe_machine, markdown, write_record

OURS, RETUNED = "balance", "supervised+la, retuned"
_TEST_SCORES = ("balanced_accuracy", "geometric_mean", "tail", "ood_auroc")
_POOLS = {
    "matched": (),
    "uniform": ("data.unlabeled_imbalance=1",),
    "reversed": ("data.unlabeled_reversed=true",),
}
_CIFAR100 = (
    *("data.labeled_head=150", "data.unlabeled_head=300"),
    *("data.validation_per_class=50", "data.groups=(30,35,35)"),
)
# Steps for the arithmetic of 2000 of FixMatch's, which takes 128 images forwards and back in each.
_EQUAL_STEPS = {
    "supervised+la": 4000,
    "fixmatch+la": 2000,
    "fixmatch+lla": 2000,
    "decab": 1600,
    "simpro": 1143,
}
_ABLATIONS = {
    **{
        f"Adam at {rate}": (
            "optimizer.name=adam",
            f"optimizer.learning_rate={rate}",
            f"optimizer.weight_decay={decay}",
        )
        for rate, decay in ((0.01, 0.05), (0.005, 0.25))
    },
    "No unlabelled loss": ("balance.unlabeled_weight=0",),
    "Pseudo-labels unadjusted": ("balance.pool_strength=0",),
    "Strength 1": ("balance.strength=1",),
    "The others' rate and decay": ("optimizer.learning_rate=0.01", "optimizer.weight_decay=0.05"),
    "The others' shifts": ("augment.shift=0.125",),
}
_FULL_ABLATIONS = {
    "No unlabelled loss": ("balance.unlabeled_weight=0",),
    "Threshold 0.95": ("balance.threshold=0.95",),
    "Strength 1.6": ("balance.strength=1.6",),
    "A shorter average": ("ema_decay=0.99",),
    "Twice the decay": ("optimizer.weight_decay=0.3",),
}
# DINOv2's features of a few labels, from which a pool has much to add.
_FROZEN = (
    *("data.image_size=98", "data.labeled_head=30", "data.labeled_imbalance=10", "data.unlabeled_head=150"),
    *(
        "data.ood_share=0.05",
        "data.validation_per_class=100",
        "data.test=",
        "data.test_share=0",
        "data.seed=7",
    ),
)


class Trial(NamedTuple):
    setting: str
    name: str
    seed: int
    config: str
    fields: tuple[str, ...]
    dataset: str = "cifar10"


def retuned(steps: int, rate: float, decay: float, shift: float) -> tuple[str, ...]:
    """The best rival, with our recipe's arithmetic, and its settings for that many steps."""
    return (
        *("method=supervised+la", f"steps={steps}", "la.strength=1.2", f"augment.shift={shift}"),
        *("optimizer.name=muon", f"optimizer.learning_rate={rate}", f"optimizer.weight_decay={decay}"),
    )


def laptop() -> Iterator[Trial]:
    settings = [("matched", seed) for seed in (7, 8, 9)] + [
        (x, 7) for x in ("reversed", "cifar100", "uniform")
    ]
    for setting, seed in settings:
        fields, dataset = (_CIFAR100, "cifar100") if setting == "cifar100" else (_POOLS[setting], "cifar10")
        yield Trial(setting, OURS, seed, "cifar10_cpu", fields, dataset)
        if setting in ("matched", "cifar100"):
            borrowed = retuned(3733, 0.0173, 0.217, 0.0625)
            yield Trial(setting, RETUNED, seed, "cifar10_cpu", (*fields, *borrowed), dataset)
        for method, steps in _EQUAL_STEPS.items():
            if method == "supervised+la" and setting in ("reversed", "uniform"):
                continue  # It has the matched setting's labels, and no use for a pool.
            yield Trial(
                setting, method, seed, "cifar10_cpu", (*fields, f"method={method}", f"steps={steps}"), dataset
            )


def ablation() -> Iterator[Trial]:
    for name, fields in {OURS: (), **_ABLATIONS}.items():
        yield Trial("from scratch", name, 7, "cifar10_cpu", fields)
        if all(field.startswith("balance.") for field in fields):
            yield Trial("frozen", name, 7, "photos", (*_FROZEN, *fields))
    for name, fields in {OURS: (), "No unlabelled loss": _ABLATIONS["No unlabelled loss"]}.items():
        yield Trial("longer", name, 7, "cifar10_cpu", ("steps=25000", *fields))
    yield Trial("longer", RETUNED, 7, "cifar10_cpu", retuned(33_333, 0.0058, 0.0725, 0.125))


def full_ablation() -> Iterator[Trial]:
    """`fast` at a third of its length, with the shifts of the whole."""
    for name, fields in {OURS: (), **_FULL_ABLATIONS}.items():
        yield Trial("WRN-28-2", name, 7, "fast", ("steps=8000", "augment.shift=0.125", *fields))


def full() -> Iterator[Trial]:
    """For an accelerator: the short schedule everywhere, and only then the long one and the rivals."""
    clean = ("data.ood=",)
    others = {"no outliers": clean, "reversed": _POOLS["reversed"], "uniform": _POOLS["uniform"]}
    yield from (Trial("matched", OURS, seed, "fast", ()) for seed in (7, 8, 9))
    for seed in (7, 8, 9):
        yield from (Trial(setting, OURS, seed, "fast", fields) for setting, fields in others.items())
        yield Trial("matched", "decab", seed, "cifar10_tin", ("steps=25000",))
    for seed in (7, 8, 9):
        yield Trial("matched", f"{OURS}, long", seed, "fast", ("steps=250000",))
        yield Trial("no outliers", f"{OURS}, long", seed, "fast", ("steps=250000", *clean))
        yield Trial("matched", "decab, long", seed, "cifar10_tin", ())
        yield Trial(
            "no outliers", "fixmatch+lla, long", seed, "cifar10_lla", ("data.validation_per_class=50", *clean)
        )


SUITES = {"laptop": laptop, "ablation": ablation, "full": full, "full-ablation": full_ablation}


def chooses(options: argparse.Namespace) -> bool:
    """Settings are chosen from an ablation, so its record and table hold no test scores."""
    return "ablation" in options.suite


def run(
    trial: Trial, options: argparse.Namespace, flags: Sequence[str], seconds: float
) -> dict[str, Any] | None:
    """None if time ran out, and it has saved."""
    folder = options.runs / f"{options.suite}-{trial.setting}-{trial.name}-seed{trial.seed}".replace(" ", "_")
    files = {"train": f"{trial.dataset}_train", "test": f"{trial.dataset}_test", "ood": "tinyimagenet_test"}
    sources = [f"data.{role}={options.data / name}.npz" for role, name in files.items() if options.data]
    # The trial comes after these, so that it may turn a source off.
    fields = [f"--config.{x}" for x in (*sources, *trial.fields, f"seed={trial.seed}", "eval_every=10000")]
    command = [sys.executable, "-m", "decab_jax.main", "--config", trial.config, f"--workdir={folder}"]
    with subprocess.Popen([*command, *fields, *flags]) as child:
        try:
            child.wait(seconds if math.isfinite(seconds) else None)
        except subprocess.TimeoutExpired:
            child.terminate()
            return None
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    results, record = (json.loads((folder / name).read_text()) for name in ("results.json", "config.json"))
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {
        **trial._asdict(),
        **{
            key: results[key]
            for key in ("step", "steps_per_second", *(() if chooses(options) else _TEST_SCORES))
        },
        "validation": [line["balanced_accuracy"] for line in lines if line["split"] == "validation"][-1],
        "hardware": record["hardware"],
    }


def table(results: Sequence[Mapping[str, Any]], key: str) -> str:
    settings, names = (dict.fromkeys(result[x] for result in results) for x in ("setting", "name"))
    scores = [
        [[x[key] for x in results if (x["setting"], x["name"]) == (s, name)] for s in settings]
        for name in names
    ]
    return markdown(
        [
            {"Run": name, **dict(zip(settings, map(over_seeds, row), strict=True))}
            for name, row in zip(names, scores, strict=True)
        ]
    )


def over_seeds(values: Sequence[float]) -> str:
    spread = f" ± {statistics.stdev(values):.1f}" if values[1:] else ""
    return f"{statistics.mean(values):.1f}{spread}" if values else ""


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="--config.FIELD=VALUE applies to every run.", allow_abbrev=False
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--output", type=Path, required=True, help="a JSON file; the table goes beside it")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where the run folders go")
    parser.add_argument(
        "--data", type=Path, help="a folder of .npz files, such as cifar10_train.npz, for downloads"
    )
    parser.add_argument("--only", nargs="+", default=(), help="the names of the rows to run")
    parser.add_argument("--minutes", type=float, default=math.inf, help="save and stop after that long")
    options, flags = parser.parse_known_args(argv)
    deadline, blank = time.monotonic() + 60 * options.minutes, {"overrides": flags, "results": []}
    record: dict[str, Any] = json.loads(options.output.read_text()) if options.output.exists() else blank
    if record["overrides"] != flags:
        parser.error(f"{options.output} was made with other flags: {' '.join(record['overrides']) or 'none'}")
    results, key = record["results"], "validation" if chooses(options) else "balanced_accuracy"
    done = {(x["setting"], x["name"], x["seed"]) for x in results}
    for trial in SUITES[options.suite]():
        if trial[:3] in done or (options.only and trial.name not in options.only):
            continue
        if not (result := run(trial, options, flags, deadline - time.monotonic())):
            print("Out of time. The same command goes on.")
            break
        results.append(result)
        write_record(options.output, describe_machine() | blank | {"results": results}, table(results, key))
    print(table(results, key))


if __name__ == "__main__":
    main()
