"""One workload on two systems, whether each is a run, a repeat, a search or a suite's part."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from raydlio.analysis.ratios import Ratio, exceeds_step, ratio_of
from raydlio.results.figures import HITS, READ_P50, READ_P99, Quantity, quantity_of
from raydlio.results.kinds import find_kind
from raydlio.results.summary import Summary
from raydlio.results.troubles import BREAKDOWNS

Standing = Literal["better", "worse", "mixed", "same", "inconclusive", "not_comparable"]
PLACES = ("data_dir", "checkpoint_folder", "model_dir", "cache_dir", "output.folder")
"""Settings that differ between any two systems."""
_NOT_LOAD = (
    *("hosts", "file", "direct", "dataset.data_folder", "checkpoint.checkpoint_folder"),
    *("storage.storage_type", "storage.storage_root", "storage.storage_library"),
    *PLACES,
)
_NOT_LOAD_SECTIONS = (
    *("versions.", "environment.", "output.", "workflow.generate_data"),
    *(
        f"storage.storage_options.{key}"
        for key in ("endpoint", "access", "secret", "region", "uri")
    ),
)
_SAME_HITS = 0.99  # Whether a chunk is written just before or after it is wanted is chance.
_BUSY_STEPS, _BUSY_NOISE = 4.0, 4.0
_HITS_BY_WAITING = 1.5  # A larger lead means that the other side lost or delayed its writes.


@dataclass(frozen=True, kw_only=True)
class Contrast:
    standing: Standing
    """Of B, by all figures and by any outage, slowdown or failed request."""
    ratios: tuple[Ratio, ...]
    load: tuple[str, ...]
    """The settings that differ and shape the load."""


def compare(a: Summary, b: Summary, tolerance_percent: float) -> Contrast:
    """Of two that completed."""
    load = _load_differences(a, b)
    pairs = ((score, b.score(score.key)) for score in a.scores)
    ratios = [ratio_of(one, other, tolerance_percent) for one, other in pairs if other]
    kind = find_kind(a.kind) if a.kind == b.kind else None
    if requests := tuple(key for key in load if kind and key in kind.same_requests):
        unjudged = (replace(each, finding="not_judged", runs_to_settle=None) for each in ratios)
        return Contrast(standing="not_comparable", ratios=tuple(unjudged), load=requests)
    ratios = [_of_equal_work(each, a, b, load) for each in ratios]
    ratios = [_unless(each, _objection(each, a, b, load, tolerance_percent)) for each in ratios]
    return Contrast(
        standing=_standing(ratios, a, b, tolerance_percent), ratios=tuple(ratios), load=load
    )


def _load_differences(a: Summary, b: Summary) -> tuple[str, ...]:
    kind = find_kind(a.kind)
    names = (getattr(kind, "place", None), *(kind.mere_names if kind else ()))
    return tuple(
        key
        for key, value in a.settings.items()
        if b.settings.get(key, value) != value
        and key not in (*_NOT_LOAD, *names)
        and not key.startswith(_NOT_LOAD_SECTIONS)
    )


def _objection(
    ratio: Ratio, a: Summary, b: Summary, load: Sequence[str], tolerance_percent: float
) -> str:
    """Why a difference that is beyond the noise still makes no winner."""
    if ratio.finding not in ("better", "worse"):
        return ""
    winner, loser = (b, a) if ratio.finding == "better" else (a, b)
    own, others = _codes(winner) - _codes(loser), loser.score(ratio.figure)
    if "failed_requests" in own:
        return "the side that is ahead had failed requests"
    hits, other_hits = winner.score(HITS.key), loser.score(HITS.key)
    if hits and other_hits and hits.mean < _SAME_HITS * other_hits.mean:
        return "the side that is ahead had fewer hits, and a miss reads nothing"
    if ratio.figure == HITS.key and _hits_came_of_waiting(winner, loser):
        return "the side that is ahead read more slowly, which gave its writes time to finish"
    if others and others.bound == "fewer than" and not _blames_storage(loser):
        return "the storage was not shown to be what held the other side back"
    if _may_be_the_clients(ratio, winner, loser, tolerance_percent):
        return "other programs kept the clients busy, which can do as much"
    if not (quantity := _quantity(ratio)).is_secondary:
        return ""
    if own & {"outage", "slowdown"}:
        return "the side that is ahead had an outage or a slowdown"
    # A side that does less of the work has an easier time with what it does.
    if _is_behind(winner, loser, tolerance_percent):
        return "the side that is ahead in this may be the slower one overall"
    if load:
        return "the loads differ"
    if not quantity.step and not _is_quicker(winner, loser):
        return "the reads took about as long"
    return ""


def _is_behind(one: Summary, other: Summary, tolerance_percent: float) -> bool:
    """In any main figure, by more than the tolerance, if perhaps only by chance."""
    pairs = ((other.score(score.key), score) for score in one.scores)
    return any(fell(ratio_of(a, b, tolerance_percent), tolerance_percent) for a, b in pairs if a)


def fell(ratio: Ratio, tolerance_percent: float) -> bool:
    """Whether B is behind in a main figure by more than the tolerance, whatever the noise."""
    quantity = _quantity(ratio)
    if quantity.is_secondary or ratio.finding not in ("worse", "inconclusive"):
        return False
    sign = -1 if quantity.better == "higher" else 1
    return sign * (ratio.change_percent or 0) > tolerance_percent


def _may_be_the_clients(
    ratio: Ratio, winner: Summary, loser: Summary, tolerance_percent: float
) -> bool:
    """Busy clients add to every wait, and make every rate noisier."""
    if "client_busy" not in _codes(loser) or (loser.diagnosis and loser.diagnosis.blames_storage):
        return False
    quantity = _quantity(ratio)
    one, other = (score for side in (winner, loser) if (score := side.score(ratio.figure)))
    if quantity.better == "lower" and quantity.step:
        return other.mean - one.mean <= _BUSY_STEPS * quantity.step
    if quantity.is_secondary:
        return not _is_quicker(winner, loser, _BUSY_STEPS)
    noisier = replace(other, noise=_BUSY_NOISE * (other.noise or quantity.noise))
    return ratio_of(one, noisier, tolerance_percent).finding != "worse"


def _is_quicker(winner: Summary, loser: Summary, steps: float = 1) -> bool:
    """A figure that follows from the reads' latency can double over a few microseconds."""
    pairs = ((winner.score(each.key), loser.score(each.key)) for each in (READ_P50, READ_P99))
    gaps = [(other.mean - one.mean) / one.quantity.step for one, other in pairs if one and other]
    return not gaps or max(gaps) > steps


def _hits_came_of_waiting(winner: Summary, loser: Summary) -> bool:
    hits, other_hits = winner.score(HITS.key), loser.score(HITS.key)
    own, other = winner.score(READ_P50.key), loser.score(READ_P50.key)
    if not (hits and other_hits and own and other):
        return False
    is_slower = ratio_of(other, own, 0).finding == "worse"
    return is_slower and hits.mean < _HITS_BY_WAITING * other_hits.mean


def _of_equal_work(ratio: Ratio, a: Summary, b: Summary, load: Sequence[str]) -> Ratio:
    """Times that were projected to one subject are of equal work, whatever was run."""
    one, other = (score.subject for side in (a, b) if (score := side.score(ratio.figure)))
    size = _quantity(ratio).grows_with
    if not size or (one == other if one or other else size not in load):
        return ratio
    return replace(ratio, finding="not_judged", reason="the sizes differ", runs_to_settle=None)


def _unless(ratio: Ratio, objection: str) -> Ratio:
    return replace(ratio, finding="inconclusive", reason=objection) if objection else ratio


def _standing(
    ratios: Sequence[Ratio], a: Summary, b: Summary, tolerance_percent: float
) -> Standing:
    found = {each.finding for each in ratios} - {"not_judged"}
    is_better = "better" in found or _broke_down(a, b, tolerance_percent)
    is_worse = "worse" in found or _broke_down(b, a, tolerance_percent)
    if is_better or is_worse:
        return "mixed" if is_better and is_worse else "better" if is_better else "worse"
    return "same" if found == {"within_noise"} else "inconclusive"


def _broke_down(side: Summary, other: Summary, tolerance_percent: float) -> bool:
    """A slowdown counts if it cost a figure. It widens the spread, so no interval shows that."""
    if _codes(side) & set(BREAKDOWNS) and not _codes(other) & set(BREAKDOWNS):
        return True
    if "slowdown" not in _codes(side) or _codes(other) & {"slowdown", *BREAKDOWNS}:
        return False
    kept = 1 - tolerance_percent / 100
    return any(
        own.mean < kept * theirs.mean
        if own.quantity.better == "higher"
        else kept * own.mean > theirs.mean
        for own in side.scores
        if (theirs := other.score(own.key))
        and own.quantity.better
        and not (own.quantity.is_secondary or own.bound or theirs.bound)
        and exceeds_step(own, theirs)
    )


def _blames_storage(summary: Summary) -> bool:
    return not summary.diagnosis or summary.diagnosis.blames_storage


def _codes(summary: Summary) -> set[str]:
    return {warning.code for warning in summary.warnings}


def _quantity(ratio: Ratio) -> Quantity:
    return quantity_of(ratio.figure)
