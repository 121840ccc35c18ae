"""How training is set up differently on CPUs and on accelerators."""

import functools
import math
import os
from collections.abc import Collection, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from decab_jax.data import stored
from decab_jax.training.sharding import replicate

# Every device repeats the optimiser's work, so the gain runs out.
_MOST_CPU_DEVICES = 8


def default_devices(batch_sizes: Collection[int]) -> Sequence[jax.Device]:
    """All of JAX's devices. Of those that we cut a CPU into, as many as divide the batches."""
    if jax.distributed.is_initialized() or not (_split_cpu() and jax.default_backend() == "cpu"):
        return jax.devices()
    common = math.gcd(*batch_sizes)
    return jax.devices()[: max(n for n in range(1, jax.device_count() + 1) if common % n == 0)]


def local_devices() -> Sequence[jax.Device]:
    if not jax.distributed.is_initialized():
        _split_cpu()
    return jax.local_devices()


@functools.cache
def _split_cpu() -> bool:
    """Makes each core a device, unless the user has chosen a number or JAX has already started.

    Cores that each take a share of the batch are faster than cores that share every operation.
    """
    flag = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if flag or jax.config.values["jax_num_cpu_devices"] > 0:
        return False
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        jax.config.update("jax_num_cpu_devices", min(cores, _MOST_CPU_DEVICES))
    except RuntimeError:
        return False
    return True


def is_cpu(mesh: Mesh) -> bool:
    return mesh.devices[0].platform == "cpu"


def default_precision(mesh: Mesh) -> str:
    return "float32" if is_cpu(mesh) else "bfloat16"


def evaluation_batch(mesh: Mesh, pixels: int) -> int:
    """Enough images of that many pixels to fill an accelerator; few enough to stay in a CPU's cache."""
    images, budget = (16, 2**18) if is_cpu(mesh) else (1024, 2**23)
    return mesh.size * min(images, 2 ** max(0, int(math.log2(budget / pixels))))


def room_for_images(mesh: Mesh) -> int:
    """The bytes of images that may stay on each device, which leaves most of its memory to the step.

    Each process also holds them on the host for a while, and a machine may run one for each GPU.
    """
    memory = mesh.local_devices[0].memory_stats() or {}
    return min(memory["bytes_limit"] // 4, 2**32) if "bytes_limit" in memory else stored.MOST_IN_MEMORY


def share(array: np.ndarray, mesh: Mesh) -> jax.Array:
    """Puts a constant on every device. A CPU's devices all use one copy, once JAX has aligned it."""
    if is_cpu(mesh):
        array = np.asarray(jax.device_put(array, mesh.local_devices[0]))
    return replicate(array, mesh)


def compiler_options(mesh: Mesh) -> dict[str, str]:
    # The CPU's default order starts every operation as early as it can, which doubles the step's memory.
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if is_cpu(mesh) else {}
