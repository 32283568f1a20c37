"""Text files that a user writes: UTF-8, with or without a byte order mark, and any line ends."""

import contextlib
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from typing import TextIO

from raydlio.config.origin import at_origin, input_file
from raydlio.errors import ConfigError

_MOST_CHARACTERS = 1_000_000
_GZIP = b"\x1f\x8b"
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")  # NUL, and bytes that the decoder has escaped.
_CONTROL = re.compile(r"[\x01-\x08\x0b\x0e-\x1f\x7f]")


def read_text(path: str | os.PathLike[str], what: str) -> str:
    """The text of a small file, with `\\n` ending each line."""
    with _open(path, what) as file:
        text = file.read(_MOST_CHARACTERS + 1)
    if len(text) > _MOST_CHARACTERS:
        raise ConfigError(f"{path} is larger than 1 MB", f"Check that it is the {what}.")
    text = _checked(text, path, first_line=1)
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise ConfigError(
            f"{path}, line {line}: a control character, not text", "Save it as plain UTF-8 text."
        )
    return text


def read_lines(path: str | os.PathLike[str], what: str) -> Iterator[str]:
    """The lines of a file of any size, which may be compressed with gzip."""
    with _open(path, what, may_be_gzip=True) as file:
        for number, line in enumerate(iter(lambda: file.readline(_MOST_CHARACTERS), ""), 1):
            if len(line) == _MOST_CHARACTERS:
                raise ConfigError(
                    f"{path}, line {number}: longer than 1 MB", f"Check that it is the {what}."
                )
            yield _checked(line, path, first_line=number)


@contextlib.contextmanager
def _open(path: str | os.PathLike[str], what: str, may_be_gzip: bool = False) -> Iterator[TextIO]:
    try:
        with open(input_file(path), "rb") as stored:
            is_gzip = may_be_gzip and stored.peek(2).startswith(_GZIP)
            plain = gzip.GzipFile(fileobj=stored) if is_gzip else stored
            # Bad bytes are escaped only so that `_checked` can name their line.
            with io.TextIOWrapper(plain, encoding="utf-8-sig", errors="surrogateescape") as file:
                yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ConfigError(
            f"{path} is a damaged or incomplete gzip file: {error}", "Download or copy it again."
        ) from None
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot read the {what} {path}: {getattr(error, 'strerror', None) or error}",
            f"Check the path; a relative one starts at {at_origin('.')}.",
        ) from None


def _checked(text: str, path: str | os.PathLike[str], first_line: int) -> str:
    if bad := _NOT_UTF8.search(text):
        line = first_line + text.count("\n", 0, bad.start())
        raise ConfigError(
            f"{path}, line {line}: not UTF-8 text (byte 0x{ord(bad[0]) & 0xFF:02x})",
            "Save it as UTF-8, or convert it from its encoding, as in "
            "`iconv -f UTF-16 -t UTF-8 OLD > NEW`.",
        )
    # Files joined with `cat` have a byte order mark at each part, and `copy` ends them with Ctrl-Z.
    return text.replace("\ufeff", "").removesuffix("\x1a")
