"""How everything here is timed."""

import math
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

_WINDOWS = 3


class Rate(NamedTuple):
    per_second: float  # The median window's.
    spread: float  # (fastest − slowest) / median
    core_seconds: float  # Processor time for each repetition, over all of this process's threads.


def seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def rate(repeat: Callable[[int], Any], window: float) -> Rate:
    """`repeat(n)` must return only once its n repetitions have finished. Sizing the window warms it up."""
    count = 2
    while (took := seconds(lambda: repeat(count))) < window / 4:  # noqa: B023
        count *= 3
    count, began = math.ceil(count * window / took), time.process_time()
    rates = [count / seconds(lambda: repeat(count)) for _ in range(_WINDOWS)]
    median = statistics.median(rates)
    return Rate(median, (max(rates) - min(rates)) / median, (time.process_time() - began) / count / _WINDOWS)


def peak_host_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Linux counts KiB.


def in_a_process(function: Any, *arguments: Any) -> Any:
    """For its own peak of memory, which a child would otherwise inherit."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
