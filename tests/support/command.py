"""Running `raydlio` as a user does, in a process of its own."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass

RAYDLIO = [sys.executable, "-m", "raydlio"]


@dataclass
class Done:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def messages(self):
        """Standard error without the lines about waits, which a busy machine can cause."""
        lines = self.stderr.splitlines(keepends=True)
        return "".join(line for line in lines if not line.startswith("waiting at "))


class Running:
    """Its output goes to files in `folder`, which is also its working directory."""

    def __init__(self, words, folder, env=None, prefix=()):
        self._paths = [folder / f"{name}-{time.monotonic_ns()}.txt" for name in ("out", "err")]
        with self._paths[0].open("w") as out, self._paths[1].open("w") as err:
            self.process = subprocess.Popen(
                [*prefix, *RAYDLIO, *map(str, words)],
                cwd=folder,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    @property
    def stderr(self):
        return self._paths[1].read_text()

    def wait_for(self, text, timeout_s=120):
        def printed():
            ended = self.process.poll() is not None
            found = text in self._paths[1].read_text()
            assert found or not ended, self._paths[1].read_text()
            return found

        eventually(printed, timeout_s)

    def finish(self, timeout_s=200):
        try:
            status = self.process.wait(timeout_s)
        finally:
            self.process.kill()
        return Done(status, *(path.read_text() for path in self._paths))


def eventually(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not true within {timeout_s} s"
        time.sleep(0.05)
    return value
