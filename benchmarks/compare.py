"""Times decab_jax beside plain and tuned PyTorch on whatever device is present, one process at a time."""

import argparse
import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.images import add_images_flag, read_images, write_sources
from benchmarks.records import describe_machine, markdown, write_record
from decab_jax.config import load_config
from decab_jax.data.stored import in_memory
from decab_jax.errors import InputError
from decab_jax.experiment import prepare
from decab_jax.run import train  # noqa: F401  A missing dependency should stop this process, not each job.

ROOT = Path(__file__).parents[1]
WORKLOADS = ("cifar10_tin", "cifar10_lla", "cifar100_lsun")
NUMERICAL_TESTS = [f"tests/test_{name}.py" for name in ("pytorch", "layers", "decab", "operations")]
OURS, PLAIN, TUNED = "decab_jax", "plain PyTorch", "tuned PyTorch"


class Job(NamedTuple):
    workload: str  # A shipped config.
    name: str
    fields: tuple[str, ...] = ()
    xla_flags: str = ""


_LLA_DEFAULTS = ("threshold=0", "soft_targets=true", "strong_views=1", "passes=separate")
ONE_GRAPH = (
    "--xla_gpu_enable_command_buffer="
    "CONDITIONAL,CONVOLUTION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION,WHILE "
    "--xla_gpu_command_buffer_scheduling_mode=CONCURRENT_REGIONS"
)
VARIANTS = (
    Job("cifar10_lla", "one CUDA graph", xla_flags=ONE_GRAPH),
    Job("cifar10_tin", "one CUDA graph", xla_flags=ONE_GRAPH),
    Job("cifar10_tin", "10 steps a call", ("steps_per_call=10",)),
    Job("cifar10_lla", "without LLA", ("method=fixmatch", *(f"fixmatch.{x}" for x in _LLA_DEFAULTS))),
    Job("cifar10_tin", "float32", ("precision=float32",)),
)


def plan(workloads: Sequence[str], variants: bool) -> list[Job]:
    """Most informative first, in case time runs out."""
    jobs = [Job(workload, name) for workload in workloads for name in (OURS, PLAIN, TUNED)]
    return [*jobs, *(job for job in VARIANTS if variants and job.workload in workloads)]


def run_python(arguments: Sequence[str], environment: Mapping[str, str], deadline: float) -> str | None:
    """Why it failed, if it did."""
    if (left := deadline - time.monotonic()) <= 0:
        return "out of time"
    # A group of its own, so that its loader and compiler workers end with it.
    child = subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env={**os.environ, **environment}, process_group=0
    )
    try:
        status = child.wait(left if math.isfinite(left) else None)
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
    return f"failed with status {status}" if status else None


def run_job(job: Job, flags: list[str], window: float, folder: Path, deadline: float) -> dict[str, Any]:
    flags = [*flags, *(f"--config.{field}" for field in job.fields)]
    module, arguments = "time_jax", {"config": job.workload, "flags": flags, "window": window}
    if job.name in (PLAIN, TUNED):
        made, data = prepare(load_config(job.workload, flags)), folder / "split.npz"
        np.savez(data, images=in_memory(made.dataset.images), labels=made.dataset.labels)
        module, settings = "time_pytorch", made.settings.to_dict()
        arguments = {"settings": settings, "data": str(data), "tuned": job.name == TUNED, "window": window}
    environment = {
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {job.xla_flags}".strip(),
        # Empty at the start, so that a workload's first compilation is cold. Variants reuse its autotuning.
        "JAX_COMPILATION_CACHE_DIR": str(folder / "jax"),
        "TORCHINDUCTOR_CACHE_DIR": os.environ.get("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor")),
    }
    output = folder / "result.json"
    error = run_python(
        ["-m", f"benchmarks.{module}", str(output), json.dumps(arguments)], environment, deadline
    )
    return job._asdict() | ({"error": error} if error else json.loads(output.read_text()))


def table(results: Sequence[Mapping[str, Any]]) -> str:
    by_job = {(result["workload"], result["name"]): result for result in results}
    workloads = list(dict.fromkeys(result["workload"] for result in results))
    return markdown(
        [
            _row(result, *(by_job.get((result["workload"], name), {}) for name in (OURS, PLAIN, TUNED)))
            for result in sorted(results, key=lambda result: workloads.index(result["workload"]))
        ]
    )


def _row(result: Mapping[str, Any], ours: Mapping, plain: Mapping, tuned: Mapping) -> dict[str, str]:
    row = {"Workload": result["workload"], "Step": result["name"]}
    if "error" in result:
        return row | {"Steps/s": result["error"]}
    speed = result["steps_per_second"]
    row |= {"Precision": result["dtype"], "Steps/s": f"{speed:.3g} ± {50 * result['spread']:.0f}%"}
    for column, other in (("× plain", plain), ("× tuned", tuned)):
        row[column] = f"{speed / other['steps_per_second']:.2f}" if "steps_per_second" in other else ""
    row |= {
        "Compile, s": f"{result['compile_seconds']:.0f}",
        "Peak GiB": f"{result['peak_bytes'] / 2**30:.1f}",
    }
    row["Views, core-ms"] = (
        f"{1000 * result['augment_core_seconds']:.1f}" if "augment_core_seconds" in result else ""
    )
    row["Views, % of step"] = (
        f"{100 * result['augment_seconds'] * speed:.1f}" if "augment_seconds" in result else ""
    )
    if "steps_per_second_without_loader" in result:
        row["Steps/s without loader"] = f"{result['steps_per_second_without_loader']:.3g}"
    if "flop_per_step" in plain:
        achieved = plain["flop_per_step"] * speed
        row["GFLOP/s"] = f"{achieved / 1e9:.0f}"
        if ours.get("dtype") == result["dtype"]:
            row["% of peak"] = f"{100 * achieved / ours['peak_flop_per_second']:.0f}"
    return row


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare",
        description=__doc__,
        epilog="--config.FIELD=VALUE changes the sizes of every workload, on both sides.",
        allow_abbrev=False,
    )
    add_images_flag(parser)
    parser.add_argument(
        "--output", type=Path, default=Path("runs/compare.json"), help="the table goes beside it"
    )
    parser.add_argument("--workloads", nargs="+", choices=(*WORKLOADS, "cifar10_cpu"), default=WORKLOADS)
    parser.add_argument("--tests", action="store_true", help="first run the numerical tests on the device")
    parser.add_argument("--variants", action="store_true", help="also time settings that may be faster")
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop by then, keeping what is done")
    parser.add_argument("--window", type=float, default=10, help="seconds in each of three timed windows")
    return parser.parse_known_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    options, overrides = _parse(argv)
    deadline = time.monotonic() + 60 * options.minutes
    jax.config.update("jax_platforms", "cpu")  # The device is for the timed processes alone.
    load_config(options.workloads[0], overrides)  # Refuses a bad flag before any work.
    images = read_images(options.images)
    record: dict[str, Any] = describe_machine() | {
        "overrides": overrides,
        "window": options.window,
        "results": [],
    }
    if options.tests:
        tests = ["-m", "pytest", "-q", "-n", str(min(8, record["cores"])), *NUMERICAL_TESTS]
        # However slow they are, most of the time is left for timing.
        limit = min(deadline, time.monotonic() + 60 * options.minutes / 3)
        record["tests"] = run_python(tests, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, limit) or "passed"
    with tempfile.TemporaryDirectory() as scratch:
        sources = {name: write_sources(name, images, Path(scratch)) for name in options.workloads}
        for job in plan(options.workloads, options.variants):
            print(f"{job.workload}: {job.name}", flush=True)
            # The laptop config's own method has no PyTorch version.
            method = ["--config.method=decab"] * (job.workload == "cifar10_cpu")
            flags = [*sources[job.workload], *method, *overrides]
            record["results"].append(run_job(job, flags, options.window, Path(scratch), deadline))
            write_record(options.output, record, table(record["results"]))
    print(table(record["results"]), f"Numerical tests: {record.get('tests', 'not run')}", sep="\n")
    if record.get("tests", "passed") != "passed" or any("error" in result for result in record["results"]):
        sys.exit("error: not everything was measured")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {error}")
