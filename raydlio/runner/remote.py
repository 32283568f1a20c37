"""A verb that was given a dashboard's address runs as a Ray job, and behaves as it would here."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import IO, Any

from raydlio.config.origin import Used
from raydlio.errors import ClusterError, Interrupted, RaydlioError, RunError
from raydlio.launch.jobs import parcel
from raydlio.launch.jobs.dashboard import Dashboard, UnreachableError
from raydlio.launch.jobs.download import Places, download, require_writable
from raydlio.launch.jobs.following import Follower
from raydlio.launch.jobs.needed import JobNeeded
from raydlio.launch.jobs.order import Call, make_order
from raydlio.launch.jobs.outbox import ENDING
from raydlio.launch.jobs.parcel import Ended
from raydlio.launch.jobs.submission import MARK, Submission
from raydlio.launch.options import Launch
from raydlio.launch.signals import interruptible
from raydlio.launch.supply import bundle
from raydlio.metrics.progress import Observer, Progress
from raydlio.output.progress import showing
from raydlio.output.text import write_bytes

_DRIVER = "raydlio.runner.job_driver"
_RECORD_S = 5.0


@dataclass(frozen=True, kw_only=True)
class Submitted:
    """What a verb returns with `detach`: a Ray job that goes on by itself."""

    status: str = "submitted"
    job: str
    address: str
    results_dir: str | None = None

    @property
    def fetch_command(self) -> str:
        place = ["--results-dir", self.results_dir] if self.results_dir else []
        return shlex.join(["raydlio", "fetch", self.job, "--address", self.address, *place])


def run_as_job(
    call: Call, verb: str, needed: JobNeeded, used: Used, streams: Mapping[str, Any] = {}
) -> Ended | Submitted:
    """`streams` may have the `stdout` and `stderr` for a program's output."""
    launch = needed.launch
    with attending(needed.address, launch) as (dashboard, display):
        order = make_order(call, used, launch, needed.workload, display.note)
        for output in order.outputs:
            require_writable(os.path.dirname(output) if output in order.continued else output)
        submission = Submission(order, verb, launch, _DRIVER)
        dashboard.check()
        places = Places(order.outputs, order.continued, submission.seal)
        job = RemoteJob(dashboard, submission.job, launch, display, places, streams)
        try:
            submission.submit(dashboard, display)
            if not launch.detach:
                display.note(f"Ray job {submission.job} on {dashboard.address}")
            if submission.seal:
                job.hand_over(submission)
            if launch.detach and not job.has_ended:
                return job.submitted
            return job.finish()
        except KeyboardInterrupt:
            return job.stop()


@contextlib.contextmanager
def attending(address: str, launch: Launch) -> Iterator[tuple[Dashboard, Display]]:
    """A terminal that hangs up ends this process alone, and the job goes on."""
    try:
        with (
            interruptible((signal.SIGINT, signal.SIGTERM)),
            contextlib.closing(Dashboard(address)) as dashboard,
            contextlib.closing(Display(launch.progress)) as display,
        ):
            yield dashboard, display
    except KeyboardInterrupt as interrupt:
        raise interrupt if isinstance(interrupt, Interrupted) else Interrupted() from None


class Display(Observer):
    """Shows progress as `showing` does, but makes way for other output between two stages."""

    def __init__(self, progress: bool | Observer) -> None:
        self._progress, self._stack = progress, contextlib.ExitStack()
        self._inner: Observer | None = None

    def progress(self, progress: Progress) -> None:
        self._opened().progress(progress)

    def note(self, text: str) -> None:
        self._opened().note(text)

    def close(self) -> None:
        if sys.stderr.isatty():  # Plain lines are in nobody's way, and keep their clock.
            self._stack.close()
            self._inner = None

    def _opened(self) -> Observer:
        self._inner = self._inner or self._stack.enter_context(showing(self._progress))
        return self._inner


class RemoteJob:
    def __init__(
        self,
        dashboard: Dashboard,
        job: str,
        launch: Launch,
        display: Display,
        places: Places,
        streams: Mapping[str, IO[Any] | None] = {},
    ) -> None:
        self.follower = Follower(dashboard, job, launch, display)
        self.files: list[str] = []
        """Those that have been fetched."""
        self.has_ended = self._has_answer = False
        self._display, self._places, self._streams = display, places, streams
        self._failure: RaydlioError | None = None

    @property
    def submitted(self) -> Submitted:
        return Submitted(
            job=self.follower.record.id,
            address=self.follower.dashboard.address,
            results_dir=next(iter(self._places.wanted), None),
        )

    def hand_over(self, submission: Submission) -> None:
        """Follows the job until it has opened its sealed order."""
        with self._recoverable("The job cannot begin without this machine, and will give up."):
            for event in self._events():
                if asked := event.get("key_wanted"):
                    submission.hand_over(self.follower.dashboard, **asked)
                elif "began" in event:
                    break

    def finish(self, replays: bool = True) -> Ended:
        """Follows the job to its end, and fetches what it wrote."""
        follower = self.follower
        hint = f"The job goes on. To follow it or get its results: {self.submitted.fetch_command}"
        with self._recoverable(hint):
            for _ in self._events(replays):
                pass
        again = replace(self.submitted, results_dir="FOLDER").fetch_command
        with self._recoverable(f"The results stay on the head. To get them: {again}"):
            self.files = download(follower, self._places, self._display)
            ended = self._answer() if self._has_answer else self._ended_without_answer()
            deadline = time.monotonic() + _RECORD_S  # So that Ray's record agrees from now on.
            while not follower.refresh().has_ended and time.monotonic() < deadline:
                time.sleep(0.05)
        return ended

    def stop(self) -> Ended:
        follower = self.follower
        follower.is_cancellable = False
        try:
            if not self.has_ended:
                with self._recoverable(f"To stop the job: {self.submitted.fetch_command} --stop"):
                    if not follower.patiently(lambda: follower.dashboard.stop(follower.record.id)):
                        raise Interrupted("interrupted before the job was submitted")
                self._display.note("stopping the job, which saves what it has")
            return self.finish()
        except Interrupted:
            raise
        except KeyboardInterrupt:
            hint = f"To get what it saved: {self.submitted.fetch_command}"
            raise Interrupted(f"interrupted while the job was ending. {hint}") from None

    def _events(self, replays: bool = True) -> Iterator[dict[str, Any]]:
        for event in () if self.has_ended else self.follower.events():
            self._show(event, replays)
            if self._has_answer or self._failure:
                break
            yield event
        self.has_ended = True

    def _show(self, event: Mapping[str, Any], replays: bool) -> None:
        places, display = self._places, self._display
        if places.seal and "sealed" in event:
            event = json.loads(places.seal.open(bytes.fromhex(event["sealed"])))
        if began := event.get("began"):
            places.local[began["inputs"]] = ""
            places.local |= {path: places.wanted_for(n) for n, path in enumerate(began["outputs"])}
        elif "progress" in event and replays:
            display.progress(Progress(**event["progress"]))
        elif "note" in event:
            display.note(places.localized(event["note"]))
        elif "failed" in event:
            self._failure = ClusterError(**event["failed"])
        self._has_answer |= "ended" in event
        for name in event.keys() & ("stdout", "stderr"):
            display.close()
            data = places.localized(event[name]).encode(errors="surrogateescape")
            write_bytes(self._streams.get(name) or getattr(sys, name), data)

    def _answer(self) -> Ended:
        follower, name = self.follower, f"{self.follower.folder}/{ENDING}"
        node_id = follower.record.node_id or ""
        content = follower.patiently(lambda: follower.dashboard.read_file(node_id, name))
        return parcel.unpack(content or b"", bundle.needs()["packages"], self._places.localized)

    def _ended_without_answer(self) -> Ended:
        """That of a job that raydlio did not submit, or whose driver was killed."""
        record, ended = self.follower.record, Ended(is_command=True)
        if self._failure:
            return replace(ended, error=self._failure)
        if record.status == "STOPPED":
            return replace(ended, error=Interrupted("interrupted: the Ray job was stopped"))
        if MARK not in record.metadata and (status := record.exit_status) is not None:
            return replace(ended, value=status if status >= 0 else 128 - status)
        cause = (record.message.strip() or record.status).splitlines()
        hint = f"See `ray job logs {record.id}`."
        if record.exit_status == -signal.SIGKILL:
            cause, hint = ["it was killed"], "Look for an out-of-memory kill on the head (`dmesg`)."
        if unfinished := [path for path in self.files if path.endswith("/unfinished.json")]:
            hint += f" What it had recorded is in {unfinished[0].rpartition('/')[0]}."
        message = f"the driver of the Ray job {record.id} ended with no answer: {cause[-1][:300]}"
        return replace(ended, error=RunError(message, hint))

    @contextlib.contextmanager
    def _recoverable(self, hint: str) -> Iterator[None]:
        try:
            yield
        except (UnreachableError, RunError) as error:
            raise type(error)(error.message, hint) from None
