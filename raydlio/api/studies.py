"""`plan`, `find_max`, `sweep` and `repeat`, for any kind.

Each takes the keywords of the kind's own function. `kind` names it, such as "kvcache", and can be
left out where the keywords tell.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Unpack, cast, overload

from raydlio.api.checking import require_function
from raydlio.api.keywords import Keywords
from raydlio.config.locations import PathLike
from raydlio.config.settings import read_value
from raydlio.config.value_types import HowMany
from raydlio.config.workload import Workload
from raydlio.errors import UsageError
from raydlio.results.base import Record
from raydlio.results.search import LimitSearch, LoadSearch, Search, SettingSweep
from raydlio.runner.benchmark import JobPlan, choose_benchmark, settings_for
from raydlio.runner.run import Work
from raydlio.runner.session import Session
from raydlio.runner.settings import RunSettings
from raydlio.studies.repeat import Repeated, Repeating
from raydlio.studies.search.find_max import FindMax
from raydlio.studies.search.sweep import Sweeping

if TYPE_CHECKING:
    from raydlio.kinds.checkpoint.plan import CheckpointPlan
    from raydlio.kinds.kvcache.plan import KvCachePlan
    from raydlio.kinds.kvcache.search_result import MaxRateSearch
    from raydlio.kinds.model_load.plan import ModelLoadPlan
    from raydlio.kinds.training.plan import Plan
    from raydlio.kinds.training.search_result import MaxSearch, Sweep

Arguments = ParamSpec("Arguments")


@overload
def plan(
    workload: Workload, *, kind: str | None = None, **keywords: Unpack[Keywords]
) -> Plan | CheckpointPlan: ...
@overload
def plan(
    workload: None = None, *, kind: str | None = None, **keywords: Unpack[Keywords]
) -> Plan | CheckpointPlan | KvCachePlan | ModelLoadPlan | JobPlan: ...
def plan(
    workload: Workload | None = None, *, kind: str | None = None, **keywords: Unpack[Keywords]
) -> Plan | CheckpointPlan | KvCachePlan | ModelLoadPlan | JobPlan:
    """What a run with these keywords would do.

    It starts nothing, except one rank to look at your own data where no workload is given.
    """
    given = {"workload": workload, **keywords}
    chosen = choose_benchmark(given, kind)
    return cast("Plan", chosen.planned(settings_for(chosen, given)).plan)


@overload
def find_max(
    workload: Workload | None = None, *, kind: None = None, **keywords: Unpack[Keywords]
) -> MaxSearch: ...
@overload
def find_max(*, kind: Literal["model-load"], **keywords: Unpack[Keywords]) -> LoadSearch: ...
@overload
def find_max(
    workload: Workload | None = None, *, kind: str, **keywords: Unpack[Keywords]
) -> LimitSearch: ...
def find_max(
    workload: Workload | None = None, *, kind: str | None = None, **keywords: Unpack[Keywords]
) -> MaxSearch | LimitSearch:
    """Search for the highest load that meets the bar, in short trials on one cluster.

    It takes the keywords of the kind's own function, such as `run`, and of `raydlio find-max`.
    No trial begins that would end after about `max_seconds`. The answer is then a lower bound.
    Raises as `run` does; an error's `result` is the search so far.
    """
    given = {"workload": workload, **keywords}
    chosen = choose_benchmark(given, kind, searching=True)
    with ExitStack() as stack:
        asked = settings_for(chosen, given, searching=True)
        search = FindMax(chosen, chosen.completed(asked, stack))
        return search.repeated_by(chosen.command_line(asked, searching=True)).run()


def find_max_rate(**keywords: Unpack[Keywords]) -> MaxRateSearch:
    """The most requests a second that a KV cache serves with a p99 first token within `ttft`."""
    return cast("MaxRateSearch", find_max(kind="kvcache", **keywords))


@overload
def sweep(
    workload: Workload | None = None,
    settings: Mapping[str, Iterable[Any]] | None = None,
    *,
    kind: None = None,
    **keywords: Unpack[Keywords],
) -> Sweep: ...
@overload
def sweep(
    workload: Workload | None = None,
    settings: Mapping[str, Iterable[Any]] | None = None,
    *,
    kind: Literal["checkpoint", "kvcache", "model-load"],
    **keywords: Unpack[Keywords],
) -> SettingSweep: ...
@overload
def sweep(
    workload: Workload | None = None,
    settings: Mapping[str, Iterable[Any]] | None = None,
    *,
    kind: str,
    **keywords: Unpack[Keywords],
) -> Search: ...
def sweep(
    workload: Workload | None = None,
    settings: Mapping[str, Iterable[Any]] | None = None,
    *,
    kind: str | None = None,
    **keywords: Unpack[Keywords],
) -> Sweep | Search:
    """A trial for each combination of the values in `settings`, whose keys are keywords of the
    kind, such as `num_client_hosts`, or workload keys.

    Raises as `run` does; an error's `result` is the sweep so far.
    """
    if not isinstance(settings or {}, Mapping):
        raise UsageError("sweep() needs a dict of settings", 'Give one such as {"seed": [1, 2]}.')
    trial_seconds = keywords.pop("trial_seconds", None)
    given = {"workload": workload, **keywords}
    with ExitStack() as stack:
        chosen = choose_benchmark(given, kind)
        return Sweeping(chosen, given, settings or {}, trial_seconds, stack).run()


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
    require_function(verb, "repeat")
    times = read_value(HowMany, times, "--repeat")
    return Repeating(times, lambda: _Call(verb, arguments, keywords)).run()


class _Call(Work[Record]):
    """Any function that takes a verb's keywords, as one of a study's runs."""

    def __init__(
        self, verb: Callable[..., Record], arguments: Iterable[Any], keywords: Mapping[str, Any]
    ) -> None:
        self._verb, self._arguments, self._keywords = verb, arguments, keywords
        given = (each for each in (*arguments, *keywords.values()) if isinstance(each, Workload))
        workload = next(given, None)
        name = workload.model.name if workload else getattr(verb, "__name__", "run")
        super().__init__(RunSettings.among(keywords), name, workload)

    def run_below(self, current: Session, root: PathLike, name: str) -> Record:
        own = {"results_dir": root, "progress": current.observer, "cancel": current.launch.cancel}
        return self._verb(*self._arguments, **{**self._keywords, **own})
