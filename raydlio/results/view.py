"""A result as plain values, ready to be shown. `output` knows nothing else about any kind.

All text here is plain: each output escapes it in its own way.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self

from raydlio.config.host_plan import HostPlan
from raydlio.results.base import Diagnosis, Outcome
from raydlio.results.figures import Figure

if TYPE_CHECKING:
    import pyarrow as pa

    from raydlio.results.summary import Summary

Tone = Literal["good", "poor", "broken", "plain"]
Row = tuple[str, str]


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    paragraphs: Sequence[str] = ()
    evidence: Sequence[str] = ()


@dataclass(frozen=True)
class Tile:
    label: str
    value: str
    note: str = ""


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    figure: dict[str, Any]
    """For plotly.js, which reads markup in text: pass a user's text through `plotting.label`."""


@dataclass(frozen=True)
class Table:
    title: str
    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers: Collection[int] = ()
    """The columns to align on the right."""
    caption: str = ""
    folded: bool = False


@dataclass(frozen=True)
class Timeline:
    """What a trace shows. Both tables count `start_s` from the same moment."""

    operations: pa.Table | None
    """rank, lane, operation, start_s and duration_s. Further columns, such as the bytes and the
    key, are shown with each operation. The operations of one lane never overlap."""
    operations_in_all: int = 0
    """How many there were, if the table holds only a random sample."""
    steps: pa.Table | None = None
    """The step records of a kind that has steps."""

    @classmethod
    def of_reads(cls, reads: pa.Table | None, in_all: int, steps: pa.Table | None = None) -> Self:
        import pyarrow as pa

        named = reads and reads.append_column("operation", pa.repeat("read", len(reads)))
        return cls(named, in_all, steps)


@dataclass(frozen=True, kw_only=True)
class View:
    """Only the first three fields are required. `view_of` adds what all runs share."""

    result: Outcome
    title: str
    verdict: Verdict
    """What a page says first, if the run completed."""
    figures: Sequence[Figure] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    """What was chosen for the run, under dotted keys."""
    settings_are_partial: bool = False
    """Whether a key that `settings` lacks is unknown, rather than unset."""
    settings_caption: str = ""
    diagnosis: Diagnosis | None = None
    is_as_published: bool = True
    """False of a renamed or modified preset, for which MLPerf's rules are not shown."""
    label: str | None = None
    meta: Mapping[str, str] = field(default_factory=dict)
    place: str = ""
    """The storage that was measured."""
    hosts: Sequence[HostPlan] = ()
    ranks: int | None = None
    num_hosts: int | None = None

    # In the terminal.
    heading: str = ""
    """By default the title."""
    preface: str = ""
    """Text between the heading and the rows."""
    rows: Sequence[Row] = ()
    """By default the figures, unless there is a preface."""
    footer: Sequence[Row] = ()
    """Rows after the diagnosis."""

    # On a page and in a trace. Generators will do, so that only the page pays for them.
    tiles: Iterable[Tile] | None = None
    """By default the figures."""
    charts: Iterable[Chart] = ()
    tables: Iterable[Table] = ()
    timeline: Timeline | None = None
    system: Sequence[Row] = ()
    """What is known of the system under test, besides the user's `meta`."""
    commands: Sequence[str] = ()
    """The commands that repeat the run."""
    parts: Sequence[str] = ()
    """The paths of the results that this one is made of, such as a search's trials."""

    # Beside other results.
    series: str = ""
    """Results of one series share a curve over their numbers of ranks. By default the kind."""
    au_bar_percent: float | None = None
    limited_by: str | None = None
    """What ended a search."""
    is_lower_bound: bool = False
    """Whether something other than the storage limited the figures."""
    method: str = ""
    """How the figures were measured. `compare` warns if two results differ in this."""
    answer: str = ""
    """For a scorecard: what the storage feeds, in a few words. By default the headline."""
    shortfall: str = ""
    """What went wrong that the first figure does not show, for a trial's line and `--strict`."""
    more_figures: Sequence[Figure] = ()
    """Figures that only a scorecard and a comparison show."""
    summaries: Sequence[Summary] = ()
    """Set by a result that stands for several runs: one for each job that it ran."""

    @property
    def name(self) -> str:
        """The name of the result's folder."""
        return self.result.results_path.rpartition("/")[2]

    @property
    def bottleneck(self) -> str | None:
        return self.diagnosis.bottleneck if self.diagnosis else None

    @property
    def figure_by_key(self) -> dict[str, Figure]:
        return {figure.quantity.key: figure for figure in self.figures}


def setting_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
