"""Trains a job in a process of its own, so that no failure outlasts it."""

import signal
import subprocess
import sys

from decab_jax.paths import AnyPath
from decab_jax.sweeps.plan import Job

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def train(job: Job, workdir: AnyPath) -> int:
    """Its exit status. A signal lets it save, and then ends the sweep."""
    command = [
        sys.executable,
        "-m",
        "decab_jax.main",
        "--config",
        job.config,
        f"--workdir={workdir / job.name}",
    ]
    heard: list[int] = []
    with subprocess.Popen([*command, *job.flags]) as child:

        def pass_on(number: int, _: object) -> None:
            heard.append(number)
            # Not Ctrl-C itself: the terminal has sent it that, and a second one would stop it unsaved.
            child.terminate()

        previous = {number: signal.signal(number, pass_on) for number in _SIGNALS}
        try:
            status = child.wait()
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
    if heard:
        print("The sweep has stopped. The same command resumes it.", file=sys.stderr)
        sys.exit(128 + heard[0])
    return status
