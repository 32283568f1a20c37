"""What `run` returns. Its fields, except the tables, are the keys of `result.json`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from raydlio.dataset.own.catalog import Skipped
from raydlio.kinds.checkpoint.figures import TrainingCheckpointFigures
from raydlio.kinds.training.diagnosis.evidence import Calibration, Evidence
from raydlio.kinds.training.figures import Figures, rows_of, step_totals
from raydlio.kinds.training.plan import Plan
from raydlio.kinds.training.user_loader.figures import LoaderFigures
from raydlio.metrics.records import Phase, joined, split_merged
from raydlio.results.base import Diagnosis, WorkloadResult, table_field


@dataclass(frozen=True, kw_only=True)
class Result(WorkloadResult):
    kind: Literal["training"] = "training"
    data_dir: str
    plan: Plan
    train: Figures
    eval: Figures | None
    checkpoint: TrainingCheckpointFigures | None
    diagnosis: Diagnosis
    retries: int
    """Requests to the storage that had to be repeated while timing."""
    first_step_at: str | None = None
    """The time of day, by the driver's clock, at which the tables' `start_s` is 0."""
    evidence: Evidence | None = None
    """None, like the tables after `steps`, unless a training epoch was finished."""
    calibration: Calibration | None = None
    loader: LoaderFigures | None = None
    """Of a run on the user's own loader."""
    left_out: tuple[Skipped, ...] = ()
    """The files in `data_dir` that the run did not take for its data, if it listed them."""
    samples_are_estimated: bool = False
    """Whether the steps come from an estimate of the samples in the user's files."""
    steps_are_sampled: bool = False
    """Whether the run had over `output.max_step_records` steps. Its figures are exact even so."""
    steps: Any = table_field(
        "rank phase epoch step start_s wait_s compute_s barrier_s checkpoint_s bytes_read"
    )
    """A pyarrow Table with a row for each step of each rank. All tables share its clock."""
    step_sums: Any = table_field("rank phase epoch step start_s wait_s compute_s barrier_s")
    """If `steps` is a sample: the steps between its rows, added up, each under its last number."""
    reads: Any = table_field("rank lane start_s duration_s bytes file")
    """A random sample of the reads (at most 100,000, and 5,000 a rank and epoch), by start:
    rank, lane, start_s, duration_s, bytes, file. A lane's reads never overlap."""
    latencies: Any = table_field("low_s high_s reads")
    """Each host's histogram of all reads, without its empty buckets: host, low_s, high_s, reads.
    All hosts and runs have the same buckets."""
    host_figures: Any = table_field("host")
    """A row for each host, with the fields of `HostEvidence`, `Latency` and `CpuUse`."""
    timeline: Any = table_field("start_s duration_s read_bytes_per_s")
    """At most 240 equal intervals, the same for each host: host, start_s, duration_s,
    read_bytes_per_s, cpu_percent, network_in_bytes_per_s, network_out_bytes_per_s,
    memory_available_bytes."""

    def all_step_rows(self) -> Any:
        """`steps` and `step_sums` in one table, whose sums are those of the whole run."""
        return joined(self.steps, self.step_sums)

    def with_steps(self, steps: Any) -> Self:
        def counted(figures: Figures, phase: Phase) -> Figures:
            by_rank, bytes_read = step_totals(rows_of(steps, phase), self.plan.ranks)
            return replace(figures, steps_by_rank=by_rank, bytes_read=bytes_read)

        evaluation = counted(self.eval, "eval") if self.eval else None
        singles, sums = split_merged(steps)
        return replace(
            self,
            steps=singles,
            step_sums=sums,
            steps_are_sampled=sums is not None,
            train=counted(self.train, "train"),
            eval=evaluation,
        )
