"""Runs one job several times on one cluster."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ParamSpec

from raydlio.config.workload import Workload
from raydlio.errors import Interrupted, RunError
from raydlio.launch.options import Launch
from raydlio.results.base import Record, RecordFields
from raydlio.results.folder import ResultsFolder
from raydlio.results.kinds import view_of
from raydlio.results.summary import summarize
from raydlio.results.view import View
from raydlio.runner.collection import Named, options_of
from raydlio.runner.ending import Ending
from raydlio.runner.run import results_root
from raydlio.runner.session import session
from raydlio.studies.repeat.result import Repeated, Run

Arguments = ParamSpec("Arguments")


def repeat(
    times: int,
    verb: Callable[Arguments, Record],
    /,
    *arguments: Arguments.args,
    **keywords: Arguments.kwargs,
) -> Repeated:
    """Call `verb`, such as `raydlio.run`, so many times with these arguments.

    The first run that fails ends all, and raises as `run` does.
    """
    given: dict[str, Any] = dict(keywords)
    launch = Launch(**{key: given[key] for key in Launch.__dataclass_fields__ if key in given})
    launch.ranks(times, "--repeat")
    workload = next((w for w in (*arguments, *given.values()) if isinstance(w, Workload)), None)
    views: list[View] = []
    with session(launch, workload) as current:
        job = workload.model.name[:40] if workload else getattr(verb, "__name__", "run")
        name = f"{job}-x{times}"
        root = results_root(given.get("results_dir"), workload)
        folder = ResultsFolder(root, launch.folder_name(name), current.environment)

        def work() -> None:
            current.connect()
            for number in range(1, times + 1):
                shown = Named(f"run {number}/{times}", current.observer)
                own = options_of(launch) | {"results_dir": folder.path, "progress": shown}
                try:
                    views.append(view_of(verb(*arguments, **given | own)))  # type: ignore[arg-type]
                except (RunError, Interrupted) as error:
                    views.extend(map(view_of, filter(None, [error.result])))
                    raise
                shown.note(views[-1].verdict.headline)

        with folder.opened(current.environment):
            ending = Ending(folder, launch)
            ending.watch(work, lambda: not views, lambda: f"run {max(len(views), 1)} of {times}: ")
            return ending.deliver(ending.save(lambda fields: _result(fields, views)))


def _result(fields: RecordFields, views: list[View]) -> Repeated:
    summary = summarize(views) if views else None
    return Repeated(
        **fields,
        runs=tuple(map(run_of, views)),
        place=views[0].place if views else "",
        summary=summary,
        warnings=summary.warnings if summary else (),
    )


def run_of(view: View, name: str = "") -> Run:
    result = view.result
    return Run(name=name, kind=result.kind, status=result.status, results_path=result.results_path)
