"""What a Ray job leaves for whoever follows it: events, its results and how it ended.

A job returns no files, but a dashboard serves those in Ray's folder of logs, for as long as the
node lives. So they go there. This module imports no library, since a job's head may lack them.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import re
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

from raydlio.metrics.progress import Observer, Progress

JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
OUTPUTS, ENDING, KEY = "outputs", "ending", "key"
PLACE_SUFFIX = ".place"
"""Beside a numbered output, the file that says by what path the results in it know it."""
SEALED_SUFFIX = ".sealed"
"""Beside a file whose secrets are masked, its true content, for the holder of the job's key."""
_PART_BYTES = 32 * 1024  # A reader gets the whole of the latest part each time that it asks.


def folder_of(job: str) -> str:
    """Below Ray's folder of logs."""
    readable = re.sub(r"[^A-Za-z0-9_-]", "_", job)[:80]
    return f"raydlio/{readable}-{hashlib.sha256(job.encode()).hexdigest()[:8]}"


def events_file(part: int) -> str:
    return f"events/{part:06}.jsonl"


def job_config() -> dict[str, Any]:
    """Empty outside a Ray job."""
    config: dict[str, Any] = json.loads(os.environ.get(JOB_CONFIG, "{}"))
    return config


def submission_id() -> str | None:
    """Of the Ray job that started this process."""
    job: str | None = (job_config().get("metadata") or {}).get("job_submission_id")
    return job


class Outbox(Observer):
    def __init__(self, job: str, logs: Path) -> None:
        self.job, self.logs, self.folder = job, logs, logs / folder_of(job)
        self._part = max(0, len(list(self.folder.glob("events/*"))) - 1)
        self._lock = threading.RLock()
        self._latest: Progress | None = None

    @classmethod
    def of_this_job(cls) -> Outbox | None:
        job = submission_id()
        return cls(job, logs) if job and (logs := _logs_folder()) else None

    def progress(self, progress: Progress) -> None:
        if progress != self._latest:
            self._latest = progress
            self.tell(progress=asdict(progress))

    def note(self, text: str) -> None:
        self.tell(note=text)

    def tell(self, **event: Any) -> None:
        """A full disk must not end the run. It shows when the results are saved."""
        with self._lock, contextlib.suppress(OSError):
            (self.folder / "events").mkdir(parents=True, exist_ok=True)
            with (self.folder / events_file(self._part)).open("a") as file:
                file.write(json.dumps(event) + "\n")
                if file.tell() >= _PART_BYTES:
                    (self.folder / events_file(self._part + 1)).write_text("{}\n")
                    file.write('{"next": true}\n')
                    self._part += 1

    def new_output(self, name: str, known_as: str | None = None) -> Path:
        """The path for a folder or a file that is to be fetched."""
        (outputs := self.folder / OUTPUTS).mkdir(parents=True, exist_ok=True)
        for number in itertools.count():
            with contextlib.suppress(FileExistsError):
                (outputs / str(number)).mkdir()
                break
        path = outputs / str(number) / (name or "results")
        (outputs / f"{number}{PLACE_SUFFIX}").write_bytes(os.fsencode(known_as or path))
        return path

    def end(self, parcel: bytes) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / ENDING).write_bytes(parcel)
        self.tell(ended=True)


def _logs_folder() -> Path | None:
    """Ray does not tell a job where it is, but the job's output goes there, or its supervisor's."""
    pid = os.getpid()
    with contextlib.suppress(OSError):
        while pid > 1:
            for descriptor in sorted(os.listdir(f"/proc/{pid}/fd"), key=int):
                with contextlib.suppress(OSError):
                    path = os.readlink(f"/proc/{pid}/fd/{descriptor}")
                    if found := re.match(r"(/.*/session_[^/]+/logs)/", path):
                        return Path(found[1])
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return None
