"""One trial of a search or of a sweep."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from raydlio.errors import RunError
from raydlio.results.kinds import view_of
from raydlio.runner.job import ResultT
from raydlio.runner.run import Run
from raydlio.runner.trials import Tried
from raydlio.storage.objects.requests import OverloadError
from raydlio.studies.runner import Step, StudyRunner


def run_trial(
    runner: StudyRunner,
    run: Run[ResultT],
    described: str,
    passes: Callable[[ResultT], bool],
    done: Sequence[Tried[ResultT]],
    **facts: Any,
) -> Tried[ResultT]:
    """`done` are the trials before it, and `facts` the fields of `Tried` that it was made with."""
    number, began = len(done) + 1, runner.now()
    step = Step(work=run, label=f"trial {number}", name=f"trial{number:02}")
    observer = runner.observer(step.label)
    observer.note(described)
    try:
        result = runner.run(step)
    except RunError as error:
        # Overload is a finding, unless the storage has yet to serve even one rank.
        may_serve_less = run.job.ranks > 1 or any(not each.result.error for each in done)
        if not (isinstance(error.__cause__, OverloadError) and may_serve_less):
            raise
        result = error.result
    passed = not result.error and passes(result)
    tried = Tried(result=result, passed=passed, took_s=runner.now() - began, **facts)
    view = view_of(result)
    figures = (
        f"{each.quantity.label} {each.quantity.show(each.value)}" for each in view.figures[:1]
    )
    outcome = "passed" if passed else f"fell short ({tried.diagnosis.bottleneck})"
    why = f": {view.shortfall}" if view.shortfall and not passed else ""
    observer.note(f"{described}: {', '.join([*figures, outcome])}{why}")
    return tried
