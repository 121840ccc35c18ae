"""Trains a classifier. Running the same command again resumes from the latest checkpoint."""

import argparse
import contextlib
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import jax

from decab_jax.commands import use_compilation_cache
from decab_jax.config.loading import load_config, shipped_configs
from decab_jax.errors import DivergedError, InputError, Stopped, StorageError
from decab_jax.evaluation.metrics import describe
from decab_jax.run import train
from decab_jax.training import cluster


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m decab_jax.main",
        description=__doc__,
        epilog="Override any config field with --config.FIELD=VALUE, such as --config.method=decab+lla.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config", required=True, help=f"a Python file, or one of: {', '.join(shipped_configs())}"
    )
    parser.add_argument(
        "--workdir", help="the run folder, local or gs://... (default: runs/<config>-<method>-seed<seed>)"
    )
    parser.add_argument(
        "--distributed", action="store_true", help="make one run of this command's processes on all hosts"
    )
    arguments, overrides = parser.parse_known_args(argv)
    # GPU hosts tune kernels together, and one that found a program in a cache of its own would not join in.
    if not arguments.distributed:
        use_compilation_cache()
    try:
        _train(arguments, overrides)
    except InputError as error:
        sys.exit(f"error: {error}")
    except DivergedError as error:
        parser.exit(1, f"error: {error}\n" if cluster.is_lead() else None)
    except Stopped as stop:
        parser.exit(128 + stop.signal, f"{stop}\n" if cluster.is_lead() else None)
    except StorageError as error:
        _exit_alone(1, f"error: {error}")
    except KeyboardInterrupt:
        _exit_alone(130, "Interrupted. The same command resumes from the latest checkpoint.")
    except Exception:
        if not jax.distributed.is_initialized():
            raise
        _exit_alone(1, traceback.format_exc())


def _train(arguments: argparse.Namespace, overrides: Sequence[str]) -> None:
    if arguments.distributed:
        cluster.join_cluster()
    with cluster.failing_together():
        config = load_config(arguments.config, overrides)
    workdir = arguments.workdir or f"runs/{Path(arguments.config).stem}-{config.method}-seed{config.seed}"
    if cluster.is_lead():
        print(f"Run folder: {workdir}", flush=True)
    results = train(config, workdir)
    if cluster.is_lead():
        print(f"Test set at step {results['step']}: {describe(results)}")
        if best := results.get("best_on_validation"):
            print(f"Test set at step {best['step']}, the best on validation: {describe(best)}")


def _exit_alone(status: int, message: str) -> NoReturn:
    """At an ordinary exit JAX waits for the other processes, which are waiting for this one's next step."""
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)
    (os._exit if jax.distributed.is_initialized() else sys.exit)(status)


if __name__ == "__main__":
    main()
