"""What a benchmark yields."""

import math
import statistics
from dataclasses import KW_ONLY, dataclass, replace


@dataclass(frozen=True)
class Figure:
    what: str
    """Its row in the manual. A later figure with the same words replaces it."""
    value: float | str | None = None
    unit: str = ""
    _: KW_ONLY
    peer: str = ""
    peer_value: float | None = None
    ratio: float | None = None
    """Of `value` to `peer_value`."""
    spread: tuple[float, float] | None = None
    """This and the target describe the ratio if there is one, and otherwise the value."""
    at_least: float | None = None
    at_most: float | None = None
    passed: bool | None = None
    """The outcome of a target that is not a range."""

    @property
    def judged(self):
        return self.value if self.ratio is None else self.ratio

    @property
    def met(self):
        """None if it has no target."""
        if self.at_least is None and self.at_most is None:
            return self.passed
        return (self.at_least is None or self.at_least <= self.judged) and (
            self.at_most is None or self.judged <= self.at_most
        )

    def cells(self):
        """raydlio's figure, the peer's and the ratio, as text."""
        spread = " ({} to {})".format(*map(shown, self.spread)) if self.spread else ""
        ours, theirs = (shown(each, self.unit) for each in (self.value, self.peer_value))
        theirs = f"{self.peer}: {theirs}" if theirs else self.peer
        if self.ratio is None:
            return ours + spread, theirs, ""
        return ours, theirs, shown(self.ratio) + spread

    def __str__(self):
        ours, theirs, ratio = self.cells()
        bounds = (("at least", self.at_least), ("at most", self.at_most))
        target = ", ".join(f"{word} {shown(bound)}" for word, bound in bounds if bound is not None)
        verdict = {None: "", True: "met", False: "MISSED"}[self.met]
        parts = ours, theirs, ratio and f"ratio {ratio}", target and f"target {target}", verdict
        return f"{self.what}: {'; '.join(filter(None, parts))}"


def shown(value, unit=""):
    """Three significant digits, or the whole number."""
    if value is None or isinstance(value, str):
        return value or ""
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return number + unit if unit.startswith("%") else f"{number} {unit}".strip()


def beside(what, ours, unit, peer, theirs, **target):
    ratio = ours / theirs if theirs else math.inf
    return Figure(what, ours, unit, peer=peer, peer_value=theirs, ratio=ratio, **target)


def within_points(what, ours, peer, theirs, points):
    """An AU that must lie near the peer's."""
    target = {"at_least": theirs - points, "at_most": theirs + points}
    return Figure(what, ours, "%", peer=peer, peer_value=theirs, **target)


def check(what, passed):
    return Figure(what, "yes" if passed else "no", passed=passed)


def median_of(rounds):
    """One figure for its rounds: the median of each number, and the range of the judged one."""
    rounds = list(rounds)
    medians = {
        name: statistics.median(getattr(each, name) for each in rounds)
        for name in ("value", "peer_value", "ratio")
        if getattr(rounds[0], name) is not None
    }
    judged = [each.judged for each in rounds]
    spread = (min(judged), max(judged)) if len(rounds) > 1 else None
    return replace(rounds[0], **medians, spread=spread)


def medians(rows):
    """Of each column."""
    return [statistics.median(column) for column in zip(*rows, strict=True)]
