"""Writes a trained model to a folder that needs neither the run nor its data."""

import argparse
import os
from collections.abc import Sequence

from decab_jax.commands import reporting_errors
from decab_jax.deploy.folder import export_model
from decab_jax.deploy.loading import load_model


def export(model: str | os.PathLike[str], output: str | os.PathLike[str]) -> None:
    export_model(load_model(model), output)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m decab_jax.export", description=__doc__)
    parser.add_argument("--model", required=True, help="a run folder or an export")
    parser.add_argument("--output", required=True, help="a new or empty folder")
    options = parser.parse_args(argv)
    with reporting_errors():
        export(options.model, options.output)
    print(f"Exported to {options.output}.")


if __name__ == "__main__":
    main()
