"""mlpstorage's --mpi-params: flags for mpirun, of which only the variables matter here."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Sequence

from raydlio.output.printing import note

FLAG = "--mpi-params"


def joined(words: Sequence[str]) -> list[str]:
    """Each value as `--mpi-params=VALUE`, since argparse would take it for a flag."""
    result, left = [], list(words)
    while left:
        word = left.pop(0)
        if not (left and word.startswith("--mpi-p") and FLAG.startswith(word)):
            result.append(word)
            continue
        result.append(f"{FLAG}={left.pop(0)}")
        # mlpstorage has also taken several values, as in: --mpi-params "-x A" "-x B"
        while left and left[0].startswith("-") and " " in left[0].partition("=")[0]:
            result.append(f"{FLAG}={left.pop(0)}")
    return result


def exports(values: Sequence[str]) -> Iterator[str]:
    """The variables that mpirun would send, each as NAME or NAME=VALUE."""
    for export in _named([word for value in values for word in _split(value)]):
        if "=" in export or export in os.environ:
            yield export
        else:
            note(f"{FLAG} names {export}, which is not set in this shell.")


def _named(words: Sequence[str]) -> Iterator[str]:
    left = iter(words)
    for word in left:
        name = word.lstrip("-") if word.startswith("-") else ""
        if name in ("genvlist", "envlist"):
            yield from filter(None, next(left, "").split(","))
        elif name in ("x", "genv", "env") and (export := next(left, "")):
            yield export if name == "x" or "=" in export else f"{export}={next(left, '')}"


def _split(value: str) -> list[str]:
    try:
        return shlex.split(value)
    except ValueError:  # An open quote. mlpstorage takes any value.
        return value.split()
