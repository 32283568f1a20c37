"""DLIO's own results. Every figure is DLIO's; what its files do not hold is None."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from raydlio.config.workload import Workload
from raydlio.config.yamltext import parse_yaml
from raydlio.errors import ConfigError
from raydlio.kinds.checkpoint.figures import CheckpointRates
from raydlio.kinds.training.figures import DlioEpoch, DlioFigures
from raydlio.results.base import Outcome, ResultWarning, table_field
from raydlio.results.files import Saved
from raydlio.units import GIB, MIB

if TYPE_CHECKING:
    import pyarrow as pa

_CONFIG_FILES = ("dlio_config/config.yaml", ".hydra/config.yaml", "configs/config.yaml")
_DATASET_KEYS = ("num_files_train", "num_files_eval", "num_samples_per_file")
_MALFORMED_ERRORS = (KeyError, TypeError, ValueError, AttributeError, OverflowError)
_MAY_BE_CACHED = ResultWarning(
    "cache_unknown",
    "DLIO noted that a host's share of the dataset fits in its memory, so the page cache may have "
    "served the reads. Use a dataset five times the hosts' memory.",
)


@dataclass(frozen=True, kw_only=True)
class DlioCheckpoints(CheckpointRates):
    saves_bytes_per_s: tuple[float, ...]
    """Each save's rate, if the statistics of the epochs are there."""
    loads_bytes_per_s: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class DlioResult(Outcome):
    kind: Literal["dlio"] = "dlio"
    status: Literal["completed"] = "completed"
    """DLIO writes a summary only at its end."""
    error: None = None
    results_path: str
    started_at: str
    ended_at: str
    ranks: int
    num_hosts: int | None
    train: DlioFigures | None
    eval: DlioFigures | None
    checkpoint: DlioCheckpoints | None
    warnings: tuple[ResultWarning, ...]
    workload: dict[str, Any]
    """Only the keys that DLIO's files state, under their current spelling."""
    host_by_rank: tuple[str, ...]
    steps: Any = table_field()
    """A pyarrow Table of rank, phase, epoch, step, wait_s and compute_s, if the ranks' files are
    there. DLIO records neither a step's start nor its time at the barrier."""


def load_dlio(saved: Saved, summary: dict[str, Any], tables: bool) -> DlioResult:
    try:
        return _load(saved, summary, tables)
    except _MALFORMED_ERRORS as error:
        raise saved.damaged(saved.name, f"not as DLIO writes it ({error!r})") from None


def _load(saved: Saved, summary: dict[str, Any], tables: bool) -> DlioResult:
    metric, ranks = summary["metric"], int(summary["num_accelerators"])
    workload: dict[str, Any] = {}
    stats: dict[str, Any] = {}
    warnings: list[ResultWarning] = []
    hosts: list[str] = []
    steps = None
    if saved.has_own_folder:
        stats = (
            saved.read_json("0_per_epoch_stats.json")
            or saved.read_json("per_epoch_stats.json")
            or {}
        )
        try:
            workload = _workload(saved)
        except ConfigError as error:
            warnings.append(
                ResultWarning("config_unread", f"DLIO's config is left out: {error.message}")
            )
        hosts, steps = _ranks(saved, ranks if tables else 0)
        if 0 < len(hosts) < ranks:
            missing = f"{len(hosts)}_output.json is missing, so the ranks' steps are left out."
            warnings.append(ResultWarning("steps_missing", missing))
            hosts, steps = [], None
    workload.setdefault("dataset", {}).update(
        {key: summary[key] for key in _DATASET_KEYS if key in summary}
    )
    bar = _number(workload.get("metric", {}).get("au"), 100)
    evaluations = [epoch["eval"] for epoch in stats.values() if "eval" in epoch]
    train = _figures(metric, "train", bar, list(stats.values()))
    checkpoint = _checkpoints(metric, stats)
    if not (train and train.au_percent is not None) and not checkpoint:
        raise saved.damaged(saved.name, "it has no figures of training or of checkpoints")
    if train and np.any(summary.get("potential_caching", 0)):
        warnings.append(_MAY_BE_CACHED)
    return DlioResult(
        results_path=saved.results_path,
        started_at=str(summary.get("start", "")),
        ended_at=str(summary.get("end", "")),
        ranks=ranks,
        num_hosts=int(summary["num_hosts"]) if "num_hosts" in summary else None,
        train=train,
        eval=_figures(metric, "eval", bar, evaluations),
        checkpoint=checkpoint,
        warnings=tuple(warnings),
        workload=workload,
        host_by_rank=tuple(hosts),
        steps=steps,
    )


def _number(value: Any, unit: float = 1) -> float | None:
    return None if value is None else float(value) * unit


def _figures(
    metric: dict[str, Any], phase: str, bar: float | None, stats: list[dict[str, Any]]
) -> DlioFigures | None:
    if not (au := metric.get(f"{phase}_au_percentage")):
        return None
    rates = metric[f"{phase}_throughput_samples_per_second"]
    durations = [each.get("duration") for each in stats] + [None] * len(au)
    verdict = metric.get(f"{phase}_au_meet_expectation")
    return DlioFigures(
        au_percent=_number(metric.get(f"{phase}_au_mean_percentage")),
        au_stdev_percent=_number(metric.get(f"{phase}_au_stdev_percentage")),
        au_bar_percent=bar,
        meets_au_bar=None if verdict is None else verdict == "success",
        samples_per_s=_number(metric.get(f"{phase}_throughput_mean_samples_per_second")),
        samples_per_s_stdev=_number(metric.get(f"{phase}_throughput_stdev_samples_per_second")),
        bytes_per_s=_number(metric.get(f"{phase}_io_mean_MB_per_second"), MIB),
        epochs=tuple(
            DlioEpoch(
                epoch=index + 1,
                au_percent=_number(percent),
                samples_per_s=_number(rate),
                duration_s=_number(durations[index]),
            )
            for index, (percent, rate) in enumerate(zip(au, rates, strict=True))
        ),
    )


def _checkpoints(metric: dict[str, Any], stats: dict[str, Any]) -> DlioCheckpoints | None:
    def rate(action: str, figure: str) -> float | None:
        return _number(metric.get(f"{action}_checkpoint_io_{figure}_GB_per_second"), GIB)

    def each_rate(action: str) -> tuple[float, ...]:
        rates = (
            _number(block.get("throughput"), GIB)
            for epoch in stats.values()
            for name, block in epoch.items()
            if name.startswith(f"{action}_ckpt")
        )
        return tuple(rate for rate in rates if rate is not None)

    if rate("save", "mean") is None and rate("load", "mean") is None:
        return None
    size_bytes = _number(metric.get("checkpoint_size_GB"), GIB)
    return DlioCheckpoints(
        bytes=None if size_bytes is None else round(size_bytes),
        save_bytes_per_s=rate("save", "mean"),
        save_bytes_per_s_stdev=rate("save", "stdev"),
        save_duration_s=_number(metric.get("save_checkpoint_duration_mean_seconds")),
        load_bytes_per_s=rate("load", "mean"),
        load_bytes_per_s_stdev=rate("load", "stdev"),
        load_duration_s=_number(metric.get("load_checkpoint_duration_mean_seconds")),
        saves_bytes_per_s=each_rate("save"),
        loads_bytes_per_s=each_rate("load"),
    )


def _workload(saved: Saved) -> dict[str, Any]:
    """By way of `Workload`, which masks secrets and spells keys and values as raydlio's results."""
    for name in _CONFIG_FILES:
        if content := saved.read(name):
            document = parse_yaml(content.decode("utf-8-sig", "replace"), name)
            workload = Workload.from_dict(document if isinstance(document, dict) else {})
            return _only_given(workload.to_dict(), workload.given_keys)
    return {}


def _only_given(section: dict[str, Any], keys: frozenset[str], prefix: str = "") -> dict[str, Any]:
    kept = {}
    for name, value in section.items():
        if prefix + name in keys:
            kept[name] = value
        elif any(key.startswith(f"{prefix}{name}.") for key in keys):
            is_section = isinstance(value, dict)
            kept[name] = _only_given(value, keys, f"{prefix}{name}.") if is_section else value
    return kept


def _ranks(saved: Saved, ranks: int) -> tuple[list[str], pa.Table | None]:
    """Up to the first rank whose file is missing."""
    import pyarrow as pa

    hosts: list[str] = []
    tables: list[pa.Table] = []
    for rank in range(ranks):
        if (output := saved.read_json(name := f"{rank}_output.json")) is None:
            break
        hosts.append(str(output.get("hostname", "")))
        try:
            tables += _step_tables(rank, output)
        except _MALFORMED_ERRORS as error:
            raise saved.damaged(name, f"not as DLIO writes it ({error!r})") from None
    return hosts, pa.concat_tables(tables) if tables else None


def _step_tables(rank: int, output: dict[str, Any]) -> Iterator[pa.Table]:
    import pyarrow as pa

    for epoch in filter(str.isdigit, output):
        record = output[epoch]
        if not isinstance(record.get("compute"), dict):
            continue  # DLIO 2.0.0 overwrites these maps after some checkpoints.
        for phase, prefix in (("train", "block"), ("eval", "eval")):
            times = [
                (proc_s, compute_s)
                for block in record["compute"]
                if block.startswith(prefix)
                for proc_s, compute_s in zip(
                    record["proc"][block], record["compute"][block], strict=True
                )
            ]
            if times:
                # `load` misses a step after each checkpoint, where `proc` and `compute` do not.
                proc_s, compute_s = np.array(times, np.float64).T
                yield pa.table(
                    {
                        "rank": np.full(len(times), rank, np.int32),
                        "phase": [phase] * len(times),
                        "epoch": np.full(len(times), int(epoch), np.int32),
                        "step": np.arange(1, len(times) + 1, dtype=np.int32),
                        "wait_s": np.maximum(proc_s - compute_s, 0),
                        "compute_s": compute_s,
                    }
                )
