"""raydlio's reading of MLPerf Storage's rules."""

from dataclasses import dataclass

from raydlio.config.workload import Workload
from raydlio.plan.training import Plan


@dataclass(frozen=True, kw_only=True)
class Verdict:
    category: str
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        return self.category


def judge_training(
    workload: Workload,
    plan: Plan,
    *,
    location: str,
    direct: bool,
    completed: bool,
    meets_au_bar: bool | None,
) -> Verdict:
    return Verdict(category="INVALID", reasons=())


def judge_checkpoint(workload: Workload, ranks: int, *, location: str, completed: bool) -> Verdict:
    return Verdict(category="INVALID", reasons=())
