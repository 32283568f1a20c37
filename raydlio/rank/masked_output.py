"""Ray keeps what a rank prints, and a user's loader may print a key that it was sent."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, TextIO

from raydlio.config.environment import Environment


class _Masked:
    def __init__(self, stream: TextIO, environment: Environment) -> None:
        self._stream, self._redact = stream, environment.redact

    def write(self, text: str) -> int:
        self._stream.write(self._redact(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def mask_output(environment: Environment) -> None:
    """That of Python's code. What native code or a child program prints is not seen here."""
    sys.stdout, sys.stderr = (_Masked(each, environment) for each in (sys.stdout, sys.stderr))
