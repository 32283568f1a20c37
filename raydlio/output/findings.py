"""What a comparison found, in sentences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from raydlio.analysis.comparison import Comparison, is_pair, labels, lacking
from raydlio.analysis.contrast import Contrast
from raydlio.analysis.pairing import Pairing
from raydlio.analysis.ratios import MOST_RUNS, Ratio
from raydlio.results.figures import HEADROOM, HITS, quantity_of
from raydlio.results.summary import Score, Summary
from raydlio.results.troubles import describe, troubles
from raydlio.results.view import View

_LISTED_SETTINGS = 4
_STANDINGS = ("better", "worse", "mixed", "same", "inconclusive")
_CELLS = {
    "better": "better",
    "worse": "WORSE",
    "within_noise": "the same",
    "inconclusive": "inconclusive",
    "lower_bound": "inconclusive: only a bound is known",
}


def summary(found: Comparison, views: Sequence[View], names: Sequence[str]) -> str:
    """What broke comes first, and then the ratios. Empty for a single result."""
    if len(views) < 2:
        return ""
    pairings, is_two = found.workloads, is_pair(views)
    said = list(_breakdowns(pairings, views, names, is_two))
    if is_two and (contrast := pairings[0].against_first.get(1)):
        said += _of_two(pairings[0], contrast, names)
        if missing := lacking(pairings[0].summaries[0], pairings[0].summaries[1]):
            said.append(f"{names[1]} has no {labels(missing)}, so it cannot pass.")
    elif not is_two:
        said += (text for n in range(1, len(names)) for text in _of_parts(pairings, n, names))
    return "REGRESSION: " * (found.regressed and is_two) + " ".join(said)


def cell(ratio: Ratio) -> str:
    """For a table: the second side over the first."""
    number = "" if ratio.ratio is None else f"{ratio.ratio:,.2f}x"
    if number and ratio.finding != "not_judged" and (ratio.low is None) != (ratio.high is None):
        number = f"{'at most' if ratio.high else 'at least'} {number}"
    elif number and ratio.finding != "not_judged" and (span := _span(ratio.low, ratio.high)):
        number += f" ({span})"
    finding = ": ".join(filter(None, (_CELLS.get(ratio.finding), ratio.reason)))
    runs = f", needs about {ratio.runs_to_settle} runs" if ratio.runs_to_settle else ""
    return ", ".join(filter(None, (number, finding + runs)))


def notes(
    pairings: Sequence[Pairing], views: Sequence[View], names: Sequence[str]
) -> Iterator[str]:
    is_two = is_pair(views)
    for pairing in pairings:
        where = "" if is_two else f" in {pairing.name}"
        ran = [(n, each) for n, each in zip(names, pairing.summaries, strict=True) if each]
        if len({each.method for _, each in ran if each.method}) > 1:
            methods = " ".join(f"{name}: {each.method}." for name, each in ran if each.method)
            yield (
                f"Warning: the results{where} were measured by different methods, which alone can "
                f"move the figures. {methods}"
            )
        for name, each in ran:
            yield from _remarks(name, each, where)
        for name, other in zip(names, pairing.summaries, strict=True):
            if not is_two and (missing := lacking(pairing.summaries[0], other)):
                yield f"{name} has no {labels(missing)}{where}."
    if is_two and (a := views[0].bottleneck) and (b := views[1].bottleneck) and a != b:
        yield f"The bottleneck went from {a} to {b}."
    yield from dict.fromkeys(view.settings_caption for view in views if view.settings_are_partial)


def _remarks(name: str, side: Summary, where: str) -> Iterator[str]:
    if side.status != "completed" and where:
        yield f"{name} did not complete{where}: {side.answer.splitlines()[0]}"
    if side.shortfall:
        yield f"{name}{where}: {side.shortfall}."
    if any(score.bound == "fewer than" for score in side.scores):
        yield f"{name}{where} ended before it found a load that passes."
    elif side.is_lower_bound:
        limit = "an unknown cause" if side.limited_by == "unknown" else side.limited_by
        yield f"{name} was limited by {limit}{where}, so its storage may feed more."
    if not where:
        yield from (f"{name} warns [{w.code}]: {w.message}" for w in side.warnings)
    elif side.warnings:
        yield f"{name} warns{where}: {', '.join(w.code for w in side.warnings)}."


def _breakdowns(
    pairings: Sequence[Pairing], views: Sequence[View], names: Sequence[str], is_two: bool
) -> Iterator[str]:
    for system, (name, view) in enumerate(zip(names, views, strict=True)):
        if (result := view.result).status != "completed":
            cause = f": {result.error.message.splitlines()[0].rstrip('.')}" if result.error else ""
            yield f"{name} did not complete ({result.status}){cause}."
        for pairing in pairings:
            if (side := pairing.summaries[system]) and (found := troubles(side.warnings)):
                detail = f": {found[0].message.rstrip('.')}" if is_two else f" in {pairing.name}"
                yield f"{name} had {describe(found)}{detail}."


def _of_two(pairing: Pairing, contrast: Contrast, names: Sequence[str]) -> Iterator[str]:
    if contrast.standing == "not_comparable":
        yield f"No winner: the sides got different requests ({_listed(contrast.load)})."
        return
    for finding in ("worse", "better"):
        if real := _with(contrast, finding):
            yield f"{_advantage(pairing, real[0], 1, names)}."
            others = (f"{quantity_of(r.figure).label} ({_values(pairing, r, 1)})" for r in real[1:])
            if real[1:]:
                yield f"{names[1]} is also {finding} in {', '.join(others)}."
    if contrast.standing == "same":
        yield f"{names[0]} and {names[1]} are the same, within the tolerance."
    elif not (_with(contrast, "better") or _with(contrast, "worse")):
        yield from _unsettled(pairing, contrast)
    elif alone := [n for n, s in zip(names, pairing.summaries, strict=True) if s and s.runs == 1]:
        yield f"{' and '.join(alone)} ran once, so the noise between runs is assumed."
    if contrast.load:
        yield f"The loads differ ({_listed(contrast.load)}), so the cause may not be the storage."


def _unsettled(pairing: Pairing, contrast: Contrast) -> Iterator[str]:
    if unsettled := _with(contrast, "inconclusive", "lower_bound"):
        # The figure that comes nearest to a real difference.
        first = max(unsettled, key=lambda r: (not quantity_of(r.figure).is_secondary, _lead(r)))
        label, span = quantity_of(first.figure).label, _span(first.low, first.high)
        is_exact = first.ratio is not None and first.finding != "lower_bound"
        number = f"{first.ratio:,.2f} times ({span}), " if is_exact else ""
        if first.runs_to_settle:
            step = f"About {first.runs_to_settle} runs of each would settle it: use --repeat."
        elif first.reason or first.finding == "lower_bound":
            step = f"More runs would not settle it: {first.reason or 'only a bound is known'}."
        else:
            step = f"It would take over {MOST_RUNS} runs of each to settle it: raise --tolerance."
        yield f"{label}: {number}{_values(pairing, first, 1)}, which is inconclusive. {step}"
    if same := _with(contrast, "within_noise"):
        yield f"The same: {labels(quantity_of(each.figure) for each in same)}."


def _of_parts(pairings: Sequence[Pairing], system: int, names: Sequence[str]) -> Iterator[str]:
    own = [(p, p.against_first[system]) for p in pairings if system in p.against_first]
    if not own:
        yield f"{names[0]} and {names[system]} completed no workload in common."
    for pairing, contrast in own:
        for real in (*_with(contrast, "worse")[:1], *_with(contrast, "better")[:1]):
            yield f"{pairing.name}: {_advantage(pairing, real, system, names)}."
    groups = {word: [p.name for p, c in own if c.standing == word] for word in _STANDINGS}
    if parts := [f"{word} at {', '.join(each)}" for word, each in groups.items() if each]:
        text = "; ".join(
            part.replace("same", "the same", part.startswith("same")) for part in parts
        )
        yield f"Against {names[0]}, {names[system]} is {text}."
    for pairing, contrast in own:
        if contrast.standing == "not_comparable":
            yield f"No winner at {pairing.name}: the requests differ ({_listed(contrast.load)})."
    if loads := [
        f"{p.name} ({_listed(c.load)})" for p, c in own if c.load and c.standing in groups
    ]:
        yield f"The loads differ at {', '.join(loads)}."


def _with(contrast: Contrast, *findings: str) -> list[Ratio]:
    """Hits explain a cache's other figures, and headroom says what a latency means."""

    def place(ratio: Ratio) -> tuple[bool, bool, bool]:
        quantity = quantity_of(ratio.figure)
        return quantity is not HITS, quantity.is_secondary, quantity is not HEADROOM

    return sorted((each for each in contrast.ratios if each.finding in findings), key=place)


def _advantage(pairing: Pairing, ratio: Ratio, system: int, names: Sequence[str]) -> str:
    """The side that is ahead comes first."""
    quantity, values = quantity_of(ratio.figure), _values(pairing, ratio, system)
    ahead, behind = (names[system], names[0])[:: 1 if ratio.finding == "better" else -1]
    if ratio.ratio is None:
        return f"{ahead} is ahead of {behind} in {quantity.label} ({values})"
    low, high = ratio.low, ratio.high
    if ratio.ratio < 1:
        low, high = high and 1 / high, low and 1 / low
    is_bound = any(score.bound for score in _scores(pairing, ratio, system))
    times = f"{'at least ' * is_bound}{_times(_lead(ratio))} times"
    sure = f"95% interval: {_span(low, high)}; {values}"
    if quantity.key.endswith("_s"):  # A rate or a time.
        return f"{ahead} is {times} faster than {behind} in {quantity.label} ({sure})"
    return f"{ahead} is {times} ahead of {behind} in {quantity.label} ({sure})"


def _values(pairing: Pairing, ratio: Ratio, system: int) -> str:
    figures = (score.figure()._replace(stdev=None) for score in _scores(pairing, ratio, system))
    return "from {} to {}".format(*(figure.text() for figure in figures))


def _scores(pairing: Pairing, ratio: Ratio, system: int) -> list[Score]:
    return [score for n in (0, system) if (score := pairing.score(n, ratio.figure))]


def _lead(ratio: Ratio) -> float:
    return max(ratio.ratio, 1 / ratio.ratio) if ratio.ratio else 1.0


def _times(times: float) -> str:
    return f"{times:,.0f}" if times >= 10 else f"{times:.1f}" if times >= 1.5 else f"{times:.2f}"


def _span(low: float | None, high: float | None) -> str:
    if low and high:
        return f"{_times(low)} to {_times(high)}"
    return f"{_times(low)} or more" if low else f"{_times(high)} or less" if high else ""


def _listed(keys: Sequence[str]) -> str:
    more = len(keys) - _LISTED_SETTINGS
    return ", ".join(keys[:_LISTED_SETTINGS]) + (f" and {more:,} more" if more > 0 else "")
