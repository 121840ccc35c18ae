"""Planning sweeps, and running a small one in real processes."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from photo_sets import SMALL, flags, write_photos
from tiny_pretrained import write_dinov2
from written_runs import write_run

from decab_jax import sweep
from decab_jax.config.papers import TABLES
from decab_jax.sweeps import cost
from decab_jax.sweeps.plan import grid, plan, share, steps_done


@pytest.mark.parametrize("name", TABLES)
def test_every_cell_of_a_table_is_a_valid_run_with_its_own_folder(name):
    cells = TABLES[name].cells
    assert len({job.name for job in plan(cells, [0], [])}) == len(cells)


def test_machines_share_every_run_once_and_seeds_come_last():
    varied = {"data.groups": ["(1,2,4)", "(1, 2,4)"], "data.ood": ["a/b.npz", "a_b.npz", "A_b.npz"]}
    jobs = plan(grid(["demo"], ["decab", "fixmatch"], varied), [5, 6], [])
    assert [job.load().seed for job in jobs] == [5] * 12 + [6] * 12
    assert len({job.name.lower() for job in jobs}) == 24
    assert all(re.fullmatch(r"[\w.+=-]+", job.name) for job in jobs)
    assert sorted(job for machine in "12345" for job in share(jobs, f"{machine}/5")) == sorted(jobs)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--config demo --methods decab fixmach", "fixmach"),
        ("--config demo --vary lla.delta", "its values"),
        ("--config demo --vary lla.detla 0 1", "lla.detla"),
        ("--config demo --vary lla.delta 0 -1", "lla.delta"),
        ("--config demo --seeds 1 2 --config.seed=3", "set seed twice"),
        ("--table lla-cifar10 --vary data.labeled_imbalance 10", "twice"),
        ("--config demo --shard 0/2", "--shard"),
        ("--table decab-cifar10 --methods simpro", "no row simpro"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused_before_it_starts(tmp_path, arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        sweep.main([*arguments.split(), "--workdir", str(tmp_path / "sweep")])
    assert not (tmp_path / "sweep").exists()


def test_the_same_run_is_planned_once():
    jobs = plan(grid(["demo"], ["crest", "fixmatch+crest", "lla"], {"lla.delta": ["0", "0.1"]}), [0], [])
    assert [job.name.removeprefix("demo-fixmatch+") for job in jobs] == [
        *("crest-seed0", "lla-lla.delta=0-seed0", "lla-lla.delta=0.1-seed0")
    ]


def test_a_run_is_finished_only_with_the_sweeps_settings(tmp_path):
    def done(*flags):
        (job,) = plan(grid(["cifar10_lla"], [""], {}), [None], flags)
        return steps_done(job, tmp_path)

    assert done() == 0
    write_run(tmp_path / "cifar10_lla-fixmatch+lla-seed0", "cifar10_lla", "steps=100")
    assert done("--config.steps=100", "--config.log_every=1") is None
    assert done("--config.steps=200") == done("--config.steps=100", "--config.lla.delta=0") == 100


def test_the_estimate_scales_one_timing_by_views_and_steps(monkeypatch):
    sizes = {"class_counts": (9, 1), "pool_size": 9, "image_shape": (), "feature_size": 1, "normalize": None}
    probed = []
    monkeypatch.setattr(cost, "_probe", lambda job: probed.append(job) or cost.Pace(10, 0.001, sizes))
    decab, supervised = plan(grid(["cifar10_cpu"], ["decab", "supervised"], {}), [0], [])
    assert cost.estimate({decab: 1000, supervised: 0}) == pytest.approx({decab: 490, supervised: 266})
    assert probed == [decab]


def test_a_sweep_outlasts_a_failure_and_a_signal_and_ends_with_a_report(tmp_path):
    write_dinov2(write_photos(tmp_path) / "encoder")
    fields = SMALL | {
        "data.train": "labeled",
        "model.pretrained": "encoder",
        "steps": 10_000,
        "eval_every": 5000,
    }
    command = [
        sys.executable,
        "-m",
        "decab_jax.sweep",
        "--config",
        "photos",
        "--workdir",
        "out",
        *flags(fields),
    ]
    command += ["--methods", "supervised+la", "--vary", "data.test", "later", "new"]
    run = tmp_path / "out/photos-supervised+la-data.test=new-seed0"
    options = {
        "cwd": tmp_path,
        "text": True,
        "env": {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])},
    }

    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as first:
        while first.poll() is None and not ((log := run / "metrics.jsonl").exists() and log.stat().st_size):
            time.sleep(0.01)
        first.send_signal(signal.SIGTERM)
        said = first.stdout.read()
    assert first.returncode == 143
    assert said.index("Estimate: ") < said.index("Run 1 of 2") < said.index("Run 2 of 2")
    assert not (run / "results.json").exists()

    second = subprocess.run(command, capture_output=True, check=False, **options)
    assert "Resuming from step" in second.stdout
    assert second.returncode == 1
    assert second.stderr.splitlines()[-1].endswith(": photos-supervised+la-data.test=later-seed0")
    assert json.loads((run / "results.json").read_text())["step"] == 10_000
    assert "supervised+la" in (tmp_path / "out/report.html").read_text()

    third = subprocess.run(
        [*command, "--shard", "2/2", "--dry-run"], capture_output=True, check=True, **options
    )
    assert "of which 1 are finished" in third.stdout
