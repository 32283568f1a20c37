"""What held a run back."""

from __future__ import annotations

from dataclasses import dataclass

from raydlio.metrics.figures import Figures


@dataclass(frozen=True)
class Diagnosis:
    bottleneck: str
    evidence: tuple[str, ...]
    summary: str = ""
    """The finding, in one sentence."""
    next_step: str = ""
    """What to try next."""
    host: str | None = None
    """The host at fault, where there is one."""


def diagnose(train: Figures) -> Diagnosis:
    if train.au_percent is None:
        return Diagnosis("unknown", ("The run did not complete.",))
    split = (
        f"The ranks spent {train.au_percent:.1f}% of the time computing, "
        f"{train.wait_percent:.1f}% waiting for data and {train.barrier_percent:.1f}% at the "
        "barrier."
    )
    return Diagnosis("none" if train.meets_au_bar else "unknown", (split,))
