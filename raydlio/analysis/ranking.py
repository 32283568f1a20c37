"""Which of several systems is ahead in one figure. The judgement is `contrast`'s."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from raydlio.analysis.contrast import compare
from raydlio.analysis.ratios import Ratio
from raydlio.results.ranges import nearest
from raydlio.results.summary import Summary


@dataclass(frozen=True, kw_only=True)
class Lead:
    best: int
    """The system with the best value, which may owe that to chance."""
    rival: int
    """The runner-up, unless `best` beats that one and fails to beat another."""
    ratio: Ratio
    """Of `best` against `rival`."""
    unlike: tuple[str, ...]
    """The settings in which the two differ so that neither can win."""

    @property
    def winner(self) -> int | None:
        return self.best if self.ratio.finding == "better" else None


def lead_in(key: str, systems: Sequence[Summary | None], tolerance_percent: float) -> Lead | None:
    """None unless two systems completed the workload and have the figure."""
    ranked = sorted(
        (
            (nearest(score) * (1 if score.quantity.better == "lower" else -1), system, summary)
            for system, summary in enumerate(systems)
            if summary and summary.status == "completed" and (score := summary.score(key))
        ),
        key=lambda entry: entry[:2],
    )
    if len(ranked) < 2:
        return None
    (_, best, ahead), leads = ranked[0], []
    for _, rival, behind in ranked[1:]:
        contrast = compare(behind, ahead, tolerance_percent)
        ratio = next(each for each in contrast.ratios if each.figure == key)
        unlike = contrast.load if contrast.standing == "not_comparable" else ()
        leads.append(Lead(best=best, rival=rival, ratio=ratio, unlike=unlike))
    return next((lead for lead in leads if lead.winner is None), leads[0])
