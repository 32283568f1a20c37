"""Runs or previews a request, and prints it as mlpstorage and DLIO would."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from raydlio.compat.dlio.files import drop_unset
from raydlio.compat.dlio.metrics import dlio_metric, metric_lines
from raydlio.compat.mlpstorage.aggregate import aggregate_training, figure_lines
from raydlio.compat.request import ToolRequest, check, generate_only, measure, plan_and_verdict
from raydlio.dataset.datagen import Generated, datagen_summary
from raydlio.dataset.size import generated_bytes
from raydlio.errors import Interrupted, RunError
from raydlio.kinds.checkpoint.result import CheckpointResult
from raydlio.kinds.checkpoint.view import checkpoint_plan_summary
from raydlio.kinds.kvcache.mlperf.result import MlperfKvCacheResult
from raydlio.kinds.training.plan import Plan
from raydlio.kinds.training.result import Result
from raydlio.kinds.training.view.summary import plan_summary
from raydlio.output import terminal
from raydlio.output.printing import BELOW_THE_BAR, note, show, while_failing
from raydlio.output.text import host_list
from raydlio.results.base import to_plain
from raydlio.units import counted, format_bytes

ToolOutcome = Result | CheckpointResult | MlperfKvCacheResult | Generated


def execute(request: ToolRequest, as_json: bool, *, loops: int = 1, strict: bool = False) -> int:
    _check(request)
    work = measure if request.is_timed else generate_only
    outcomes = looped(lambda: work(request), loops, as_json)
    return BELOW_THE_BAR if strict and any(_fails_strict(request, o) for o in outcomes) else 0


def looped(run: Callable[[], ToolOutcome], loops: int, as_json: bool) -> list[ToolOutcome]:
    """Shows each run. With `--json` and several loops, the document is `{"runs": [...]}`."""
    outcomes: list[ToolOutcome] = []
    for _ in range(loops):
        try:
            outcomes.append(run())
        except (RunError, Interrupted) as ending:
            if ending.result is not None:
                with while_failing():
                    _show([*outcomes, ending.result], loops, as_json, is_last=True)
            raise
        _show(outcomes, loops, as_json, is_last=len(outcomes) == loops)
    return outcomes


def preview(request: ToolRequest, as_json: bool, *, with_config: bool = False) -> None:
    workload, flow = request.workload, request.workload.workflow
    _check(request)
    for text in workload.notes:
        note(text)
    document, lines = _timed_plan(request) if request.is_timed else _datagen_plan(request)
    places = {"results_dir": request.results}
    if request.is_timed and (edition := request.edition):
        for _, text in edition.filesystem_findings(
            request.tested.uri, request.results, is_made_here=True
        ):
            note(f"as seen from this machine, {text}. That makes a run INVALID.")
    if flow.train or flow.generate_data:
        places["data_dir"] = request.data.uri
    if flow.checkpoint:
        places["checkpoint_folder"] = request.checkpoints.uri
    lines += [f"{name.partition('_')[0].capitalize()}: {place}" for name, place in places.items()]
    document |= places | {"workload": workload.to_dict()}
    if with_config:
        import yaml

        config = {"workload": drop_unset(workload.to_dict())}
        lines += ["", yaml.safe_dump(config, sort_keys=False)]
    show(document, "\n".join(lines), as_json)


def _check(request: ToolRequest) -> None:
    """The checks that come before both a run and its preview."""
    check(request)
    workload, root = request.workload, request.workload.storage.storage_root
    if workload.workflow.checkpoint and root not in ("", ".", "./"):
        place = request.checkpoints
        if "://" not in place.uri and not f"{place.uri}/".startswith(f"{os.path.abspath(root)}/"):
            note(
                "As in DLIO, storage.storage_root does not place checkpoints on a filesystem: "
                f"they go to {place.uri}. Set checkpoint.checkpoint_folder to move them."
            )


def _timed_plan(request: ToolRequest) -> tuple[dict[str, Any], list[str]]:
    planned, verdict = plan_and_verdict(request)
    if isinstance(planned, Plan):
        summary = plan_summary(request.workload, planned)
    else:
        summary = checkpoint_plan_summary(request.workload, planned)
    lines = [summary, f"MLPerf rules: {verdict.category} at best ({verdict.disclaimer})"]
    lines += [f"  {reason}" for reason in verdict.reasons]
    return to_plain(planned) | {"rules": to_plain(verdict)}, lines


def _datagen_plan(request: ToolRequest) -> tuple[dict[str, Any], list[str]]:
    dataset, hosts = request.workload.dataset, request.hosts
    files = dataset.num_files_train + dataset.num_files_eval
    size_bytes = round(files * dataset.num_samples_per_file * dataset.sample_bytes)
    written_bytes = generated_bytes(request.workload)
    document = {
        "ranks": request.ranks,
        "hosts": to_plain(hosts),
        "num_files_train": dataset.num_files_train,
        "dataset_bytes": size_bytes,
        "generated_bytes": written_bytes,
    }
    what = f"{counted(files, f'{dataset.format} file')}, about {format_bytes(written_bytes)}"
    return document, [f"To generate: {what}", f"Hosts: {host_list(hosts)}"]


def _show(outcomes: list[ToolOutcome], loops: int, as_json: bool, is_last: bool) -> None:
    text = _text(outcomes[-1])
    if as_json and not is_last:
        note(text)
        return
    document: dict[str, Any] = {"runs": outcomes}
    trained = [each for each in outcomes if isinstance(each, Result) and each.status == "completed"]
    if len(trained) == loops and (figures := aggregate_training(list(map(dlio_metric, trained)))):
        document["aggregate"] = figures
        text = "\n".join(
            [text, "", "The five timed runs, after the warm-up:", *figure_lines(figures)]
        )
    show(document if loops > 1 else outcomes[-1], text, as_json)


def _text(outcome: ToolOutcome) -> str:
    if isinstance(outcome, Generated):
        return datagen_summary(outcome)
    text = terminal.summary(outcome)
    if outcome.status != "completed" or isinstance(outcome, MlperfKvCacheResult):
        return text
    return f"{metric_lines(outcome, outcome.plan.ranks)}\n{text}"


def _fails_strict(request: ToolRequest, outcome: ToolOutcome) -> bool:
    if isinstance(outcome, Generated):
        return False
    is_slow = isinstance(outcome, Result) and not outcome.train.meets_au_bar
    return is_slow or not request.allows(outcome.rules)
