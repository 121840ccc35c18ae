"""Tells the user about their files."""

import sys
from collections.abc import Sequence


def warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr, flush=True)


def printable(name: str) -> str:
    r"""A file's name, with each byte that is not UTF-8 spelt as \xNN."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def some(names: Sequence[str], most: int = 10) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
