"""Running `raydlio` with its standard output and error on a terminal, a pipe or a file."""

import contextlib
import os
import pty
import subprocess
import tempfile
import tty
from concurrent.futures import ThreadPoolExecutor

from tests.support.command import RAYDLIO, Done

KINDS = ("terminal", "pipe", "file")


def run_on(stdout, stderr, words, folder, env=None):
    """Each stream is one of `KINDS`, `abandoned` for a pipe whose reader has gone, or `full`."""
    env = {**os.environ, "TERM": "xterm", **(env or {})}
    env.pop("PYTHONUNBUFFERED", None)  # It would hide what goes wrong in the last flush.
    with ThreadPoolExecutor(2) as readers:
        with contextlib.ExitStack() as ends:
            (out, read_out), (err, read_err) = (
                _open(kind, readers, ends) for kind in (stdout, stderr)
            )
            status = subprocess.run(
                [*RAYDLIO, *words],
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                timeout=200,
            ).returncode
        return Done(status, read_out().decode(), read_err().decode())


def _open(kind, readers, ends):
    """The end to write to, and a function that gives what was written once that end is closed."""
    if kind == "file":
        writer, path = tempfile.mkstemp()
        reader = os.open(path, os.O_RDONLY)
        os.unlink(path)
    elif kind == "terminal":
        reader, writer = pty.openpty()
        tty.setraw(writer)
    elif kind == "full":
        return ends.enter_context(open("/dev/full", "wb")), bytes
    else:
        reader, writer = os.pipe()
    ends.callback(os.close, writer)
    if kind == "abandoned":
        os.close(reader)
        return writer, bytes
    if kind == "file":
        return writer, lambda: _read(reader)
    return writer, readers.submit(_read, reader).result


def _read(reader):
    parts = []
    with contextlib.suppress(OSError):  # A terminal tells its end with EIO.
        while part := os.read(reader, 1 << 16):
            parts.append(part)
    os.close(reader)
    return b"".join(parts)
