"""What raydlio said, taken from a result of any kind."""

from dataclasses import dataclass, field, replace
from datetime import datetime

import raydlio
from raydlio.results.kinds import view_of


@dataclass(frozen=True, kw_only=True)
class Said:
    passed: bool = False
    error: str | None = None
    causes: tuple[str, ...] = ()
    """The bottleneck, and then the further ones."""
    host: str | None = None
    summary: str = ""
    outages: tuple[tuple[float, float], ...] = ()
    """Each one's start, by `time.time`, and its length. Likewise the next."""
    slowdowns: tuple[tuple[float, float], ...] = ()
    failed_requests: int = 0
    answer: float | None = None
    limited_by: str | None = None
    settings: dict = field(default_factory=dict)

    def since(self, origin):
        """With times that count from that `time.time`."""

        def moved(spells):
            return tuple((round(at - origin, 2), round(for_s, 2)) for at, for_s in spells)

        return replace(self, outages=moved(self.outages), slowdowns=moved(self.slowdowns))

    def __str__(self):
        parts = [
            f"an error: {self.error[:200]!r}"
            if self.error
            else "a pass"
            if self.passed
            else "a miss",
            " and ".join(self.causes),
            self.host and f"on {self.host}",
            *(f"an outage at {at:g} s for {for_s:g} s" for at, for_s in self.outages),
            *(f"a slowdown at {at:g} s for {for_s:g} s" for at, for_s in self.slowdowns),
            self.failed_requests and f"{self.failed_requests} failed requests",
            self.limited_by and f"the answer {self.answer:g}, limited by {self.limited_by}",
            self.summary and repr(self.summary),
        ]
        return ", ".join(filter(None, parts))


@dataclass(frozen=True)
class Compared:
    """B against A."""

    regressed: bool
    findings: dict[str, str]
    """By figure."""

    def __str__(self):
        findings = ", ".join(f"{key} {finding}" for key, finding in self.findings.items())
        return f"{'regressed' if self.regressed else 'not regressed'} ({findings})"


def said_by(result, error=None):
    text = error and f"{error.message} {error.hint}".strip()
    if result is None:
        return Said(error=text)
    is_suite = result.kind == "suite"
    is_search = hasattr(result, "limited_by")
    parts = result.runs if is_suite else result.trials if is_search else None
    runs = [result] if parts is None else [raydlio.load_result(p.results_path) for p in parts]
    diagnosis = (result.parts[0] if is_suite else result).diagnosis
    answer = _answer(result) if is_search else None
    return Said(
        passed=not error and (bool(answer) if is_search else _passed(result)),
        error=text,
        causes=(diagnosis.bottleneck, *diagnosis.also) if diagnosis else (),
        host=diagnosis and diagnosis.host,
        summary=diagnosis.summary if diagnosis else "",
        outages=tuple(_spell(o) for run in runs for o in run.outages if not o.clients_paused),
        slowdowns=tuple(_spell(each) for run in runs for each in run.slowdowns),
        failed_requests=sum(run.failed_requests.count for run in runs if run.failed_requests),
        answer=answer,
        limited_by=result.limited_by if is_search else None,
        settings=diagnosis.settings if diagnosis else {},
    )


def compared(a, b):
    found = raydlio.compare(a, b)
    contrasts = (contrast for workload in found.workloads for contrast in workload.contrasts)
    return Compared(found.regressed, {each.figure: each.finding for each in contrasts})


def figures_of(result):
    """Those that advice should improve. More is better."""
    match result.kind:
        case "checkpoint":
            return result.checkpoint.save_bytes_per_s, result.checkpoint.load_bytes_per_s
        case "model-load":
            return (result.model_load.bytes_per_s,)
        case "kvcache":
            return (1 / sum(result.kvcache.mean_stage_s.values()),)
    return (result.train.busy_percent or result.train.au_percent,)


def _passed(result):
    """Where the two ways to ask disagree, a user may act on the kinder."""
    meets_bar = result.kind == "training" and result.train.meets_bar
    return bool(meets_bar) or view_of(result).verdict.tone not in ("poor", "broken")


def _answer(search):
    names = ("max_accelerators", "max_requests_per_s", "max_load")
    return next(getattr(search, name) for name in names if hasattr(search, name))


def _spell(incident):
    return datetime.fromisoformat(incident.at).timestamp(), incident.duration_s
