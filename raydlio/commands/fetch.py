"""`fetch`: follow a Ray job, and bring its results to this machine."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from raydlio.commands.report import load_result
from raydlio.config.locations import PathLike, normalize_location
from raydlio.config.settings import option, verb
from raydlio.errors import Interrupted, RunError, UsageError
from raydlio.launch.jobs.download import Places, require_writable
from raydlio.launch.jobs.parcel import Ended
from raydlio.launch.options import Launch, is_dashboard
from raydlio.output.terminal import summary
from raydlio.results.base import Record
from raydlio.results.files import MAIN_FILES
from raydlio.results.folder import to_json
from raydlio.runner.remote import RemoteJob, Submitted, attending
from raydlio.units import counted

_OF_FOLLOWING = ("address", "stall_timeout", "progress", "cancel")


class FetchSettings(Launch, group="job"):
    left_out = dict.fromkeys(
        Launch.options().keys() - _OF_FOLLOWING, "The job has its settings already."
    )

    job: str | Submitted = option("the job's name in Ray", kw_only=False, metavar="JOB")
    results_dir: PathLike | None = option(
        "the folder for its results (default: results)", default=None, flags="--* -rd", metavar="R"
    )
    stop: bool = option("stop the job first, as Ctrl-C does in the command itself", default=False)


@verb(FetchSettings)
def fetch(settings: FetchSettings) -> Any:
    """Wait for a job that was detached, lost its connection, or came from `ray job submit`.

    Returns or raises as the job's own function did. For a command, it returns the last result.
    Ctrl-C leaves the job running.
    """
    ended = fetched(settings)
    value = ended.shown[-1][0] if ended.shown else None if ended.is_command else ended.value
    if ended.is_command and isinstance(value, Record) and os.path.isdir(value.results_path):
        value = load_result(value.results_path)  # With its tables.
    if ended.error:
        vars(ended.error).setdefault("result", value)
        raise ended.error
    if ended.is_command and ended.value and getattr(value, "status", "") in ("", "failed"):
        error = RunError(f"the job's command ended with status {ended.value}", "See its log.")
        error.result = value
        raise error
    return value


def fetched(settings: FetchSettings) -> Ended:
    given = settings.job
    known = given if isinstance(given, Submitted) else Submitted(job=given.strip(), address="")
    address = settings.address or known.address or os.environ.get("RAY_ADDRESS", "")
    if not is_dashboard(address):
        raise UsageError("`fetch` needs the cluster's dashboard", "Add --address http://HEAD:8265.")
    if "://" in (
        folder := normalize_location(settings.results_dir or known.results_dir or "results")
    ):
        raise UsageError(f"--results-dir is {folder}", "`fetch` needs a folder on this machine.")
    require_writable(folder)
    with attending(address, settings) as (dashboard, display):
        dashboard.check()
        job = RemoteJob(dashboard, known.job, settings, display, Places([folder]))
        is_over = job.follower.refresh().has_ended
        try:
            ended = job.stop() if settings.stop and not is_over else job.finish(not is_over)
        except Interrupted:
            raise
        except KeyboardInterrupt:
            hint = f"To stop it: {job.submitted.fetch_command} --stop"
            raise Interrupted(f"interrupted; the job is left as it is. {hint}") from None
        if job.files and not _result_folders(job.files):
            display.note(f"saved {counted(len(job.files), 'file')} in {folder}")
    if ended.shown:
        return ended
    if not ended.is_command:  # A script submitted it.
        value = getattr(ended.error, "result", None) if ended.error else ended.value
        text = summary(value) if isinstance(value, Record) else to_json(value)
        return ended if value is None else replace(ended, shown=((value, text),))
    results = map(load_result, _result_folders(job.files))
    return replace(ended, shown=tuple((result, summary(result)) for result in results))


def _result_folders(files: list[str]) -> list[str]:
    """Without those of a study's own runs."""
    folders = {os.path.dirname(path) for path in files if os.path.basename(path) in MAIN_FILES}
    return sorted(f for f in folders if not any(f.startswith(f"{other}/") for other in folders))
