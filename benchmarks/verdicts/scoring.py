"""What was said, held against what was expected."""

import os
from dataclasses import dataclass

_LEAST_GAIN = 1.05


@dataclass(frozen=True, kw_only=True)
class Score:
    """None means that the target does not apply to the scenario."""

    false_pass: bool | None = None
    worse_called_better: bool | None = None
    cleared_or_blamed: bool | None = None
    cause: str | None = None
    """`named`, `unknown` or `wrong`."""
    accused: bool | None = None
    advice_helped: bool | None = None

    @property
    def misses(self):
        found = {
            "passed": self.false_pass,
            "worse called better": self.worse_called_better,
            "cleared or blamed wrongly": self.cleared_or_blamed,
            f"cause {self.cause}": self.cause in ("unknown", "wrong"),
            "healthy accused": self.accused,
            "advice did not help": self.advice_helped is False,
        }
        return [name for name, missed in found.items() if missed]


def of_healthy(expected, said):
    """To blame it is to name it as the bottleneck. To accuse it is that, or any other alarm."""
    named = set(said.causes) - expected.also_true
    blamed = any(map(_is_storage, named)) or said.limited_by == "storage"
    alarms = (
        said.error,
        expected.passes and not said.passed,
        expected.answer is not None and said.answer != expected.answer,
        "straggler" in named,
        said.outages,
        said.slowdowns,
        said.failed_requests,
    )
    return Score(cleared_or_blamed=blamed, accused=blamed or any(alarms))


def of_fault(expected, said, damaged=()):
    """The times in `said` count from the planting."""
    must_miss, has_answer = expected.passes is False, expected.answer is not None
    too_many = has_answer and (said.answer or 0) > expected.answer
    too_few = has_answer and said.limited_by == "storage" and said.answer < expected.answer
    return Score(
        false_pass=(must_miss and said.passed) or too_many if must_miss or has_answer else None,
        cleared_or_blamed=too_few or _is_cleared(expected, said),
        cause=_cause(expected, said, damaged),
    )


def of_twins(there, back):
    """Two runs on the same healthy storage, compared in both orders."""
    findings = {*there.findings.values(), *back.findings.values()}
    return Score(accused=there.regressed or back.regressed or bool(findings & {"better", "worse"}))


def of_unequals(there, back):
    """`there` has the worse system as B. `back` is None if that one's run failed."""
    findings = set(there.findings.values())
    flattered = "better" in findings or bool(
        back and (back.regressed or "worse" in back.findings.values())
    )
    # To say that more runs are needed is honest. To let the gate pass without that is not.
    is_unsure = not there.regressed and bool(findings & {"inconclusive", "noise_unknown"})
    is_unsure &= "worse" not in findings
    return Score(
        false_pass=not there.regressed and not is_unsure,
        worse_called_better=flattered,
        cause="named" if there.regressed else "unknown" if is_unsure else "wrong",
    )


def has_improved(before, after):
    """One figure gains more than noise would give it."""
    return any(new > _LEAST_GAIN * old for old, new in zip(before, after, strict=True))


def _is_storage(name):
    return name.startswith("storage_")


def _is_cleared(expected, said):
    """Something else is named, and nothing points at the storage. Damage is no bottleneck."""
    if said.error or expected.names_file or said.outages or said.slowdowns:
        return False
    suspects = (_is_storage(name) or name in ("straggler", "unknown") for name in said.causes)
    return bool(said.causes) and not any(suspects)


def _cause(expected, said, damaged):
    if expected.names_file:
        if any(os.path.basename(key) in (said.error or "") for key in damaged):
            return "named"
        return "wrong" if said.passed else "unknown"
    if said.error:
        return "named" if expected.may_fail else "wrong"
    first, *_ = causes = said.causes or ("unknown",)
    if first not in expected.names | expected.also_true:
        return "unknown" if first == "unknown" else "wrong"
    if expected.outage:
        is_named = _has_outage(expected, said)
    elif expected.slowdown:
        is_named = _has_slowdown(expected, said)
    else:
        is_named = bool(expected.names & set(causes))
    details = (
        expected.host in (None, said.host),
        said.failed_requests or not expected.counts_failures,
        said.limited_by in (None, "storage"),
    )
    return "named" if is_named and all(details) else "wrong"


def _has_outage(expected, said):
    at_s, for_s = expected.outage
    return any(
        abs(start - at_s) <= expected.within_s and abs(length - for_s) <= expected.within_s
        for start, length in said.outages
    )


def _has_slowdown(expected, said):
    """Its start is what an array's log would show. Its end depends on the backlog that it left."""
    at_s = expected.slowdown.at_s
    return any(abs(start - at_s) <= expected.within_s + 0.5 for start, _ in said.slowdowns)
