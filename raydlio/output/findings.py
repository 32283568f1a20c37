"""What a comparison found, in sentences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from raydlio.analysis.comparison import is_pair, labels, lacking, left_out
from raydlio.analysis.contrast import Contrast
from raydlio.analysis.pairing import Pairing
from raydlio.analysis.ratios import MOST_RUNS, Ratio
from raydlio.output.leads import advantage, span_text, times_text
from raydlio.output.plain_words import cause_text
from raydlio.results.figures import HEADROOM, HITS, quantity_of
from raydlio.results.summary import Score, Summary
from raydlio.results.troubles import describe, troubles
from raydlio.results.view import View

_LISTED_SETTINGS = 4
_BY_OTHER_METHODS = "measured by different methods, which alone can move the figures"
_AMOUNTS = ("dataset.num_files_train", "checkpoint.num_checkpoints_")
_STANDINGS = ("better", "worse", "mixed", "same", "inconclusive")


def breakdowns(
    pairings: Sequence[Pairing], views: Sequence[View], names: Sequence[str]
) -> Iterator[str]:
    """What must be said before any figure."""
    is_two = is_pair(views)
    for system, (name, view) in enumerate(zip(names, views, strict=True)):
        own = [(p.name, side) for p in pairings if (side := p.summaries[system])]
        failed = ", ".join(part for part, side in own if side.name and side.status == "failed")
        if (result := view.result).status != "completed":
            cause = result.error.message.partition("\n")[0].rstrip(".") if result.error else ""
            how = f" ({result.status}){f': {cause}' * bool(cause)}"
            yield f"{name} did not complete{f': {failed} failed' if failed else how}."
        happened: dict[str, list[str]] = {}
        for part, side in own:
            if (found := troubles(side.warnings)) and is_two:
                yield f"{name} had {describe(found)}: {found[0].message.rstrip('.')}."
            elif found:
                happened.setdefault(describe(found), []).append(part)
        yield from (f"{name} had {what} in {', '.join(at)}." for what, at in happened.items())


def against_first(
    pairings: Sequence[Pairing], views: Sequence[View], names: Sequence[str]
) -> Iterator[str]:
    """What a gate goes by: each system against the baseline, in all figures."""
    if not is_pair(views):
        yield from (text for n in range(1, len(names)) for text in _of_parts(pairings, n, names))
    elif contrast := pairings[0].against_first.get(1):
        a, b = pairings[0].summaries
        yield from _of_two(pairings[0], contrast, names)
        if missing := lacking(a, b):
            yield f"{names[1]} has no {labels(missing)}, so it cannot pass."
        yield from _not_run(pairings[0], names, "")


def notes(
    pairings: Sequence[Pairing], views: Sequence[View], names: Sequence[str]
) -> Iterator[str]:
    """What makes the results less alike than they look."""
    is_two = is_pair(views)
    unlike = [p for p in pairings if len({s.method for s in p.summaries if s and s.method}) > 1]
    if unlike and is_two:
        ran = zip(names, unlike[0].summaries, strict=True)
        methods = " ".join(f"{name}: {each.method}." for name, each in ran if each)
        yield f"Warning: the results were {_BY_OTHER_METHODS}. {methods}"
    elif unlike:
        yield (
            f"{', '.join(pairing.name for pairing in unlike)}: {_BY_OTHER_METHODS}. A bucket and a "
            "filesystem have different data loaders, and releases may differ too."
        )
    for pairing in () if is_two else pairings:
        where = f" in {pairing.name}"
        yield from _not_run(pairing, names, where)
        for name, other in zip(names, pairing.summaries, strict=True):
            is_said = other and other.status != "completed"
            if not is_said and (missing := lacking(pairing.summaries[0], other)):
                yield f"{name} has no {labels(missing)}{where}."
    if is_two and (a := views[0].bottleneck) and (b := views[1].bottleneck) and a != b:
        yield f"The limit of {names[0]}: {cause_text(a)}. Of {names[1]}: {cause_text(b)}."
    yield from dict.fromkeys(view.settings_caption for view in views if view.settings_are_partial)


def unequal_loads(pairings: Sequence[Pairing]) -> Iterator[str]:
    loads = {
        pairing.name: list(dict.fromkeys(k for c in pairing.against_first.values() for k in c.load))
        for pairing in pairings
    }
    more = [name for name, keys in loads.items() if any(k.startswith(_AMOUNTS) for k in keys)]
    if more:
        yield f"One system got more files of the same work ({', '.join(more)})."
    words = {
        name: [k.replace(".", " ").replace("_", " ") for k in keys if not k.startswith(_AMOUNTS)]
        for name, keys in loads.items()
    }
    if said := ", ".join(f"{name} ({_listed(keys)})" for name, keys in words.items() if keys):
        yield f"The loads differ at {said}, so the cause may not be the storage."


def remarks(
    pairings: Sequence[Pairing], views: Sequence[View], names: Sequence[str]
) -> Iterator[str]:
    """For the JSON, with their codes: what a scorecard says in its marks and its caveats."""
    for pairing in pairings:
        where = "" if is_pair(views) else f" in {pairing.name}"
        for name, side in zip(names, pairing.summaries, strict=True):
            yield from _remarks(name, side, where) if side else ()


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


def _not_run(pairing: Pairing, names: Sequence[str], where: str) -> Iterator[str]:
    for name, side in zip(names, pairing.summaries, strict=True):
        if unasked := dict.fromkeys(q for each in pairing.summaries for q in left_out(each, side)):
            yield f"They differ in what was run{where}: {name} did not run {labels(unasked)}."


def _of_two(pairing: Pairing, contrast: Contrast, names: Sequence[str]) -> Iterator[str]:
    if contrast.standing == "not_comparable":
        yield f"No winner: the sides got different requests ({_listed(contrast.load)})."
        return
    for finding in ("worse", "better"):
        if real := _with(contrast, finding):
            yield f"{_advantage(pairing, real[0], 1, names)}."
            if others := [quantity_of(each.figure) for each in real[1:]]:
                yield f"{names[1]} is also {finding} in {labels(others)}."
    if contrast.standing == "same":
        yield f"{names[0]} and {names[1]} are the same, within the tolerance."
    elif not (_with(contrast, "better") or _with(contrast, "worse")):
        yield from _unsettled(pairing, contrast)
    if contrast.load:
        yield f"The loads differ ({_listed(contrast.load)}), so the cause may not be the storage."


def _unsettled(pairing: Pairing, contrast: Contrast) -> Iterator[str]:
    if unsettled := _with(contrast, "inconclusive", "lower_bound"):
        # The figure that comes nearest to a real difference.
        first = max(
            unsettled, key=lambda r: (not quantity_of(r.figure).is_secondary, advantage(r)[0] or 1)
        )
        label, span = quantity_of(first.figure).label, span_text(first.low, first.high)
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
    groups = {word: [p.name for p, c in own if c.standing == word] for word in _STANDINGS}
    everything = [f"all {len(pairings):,} workloads"]
    groups = {w: everything if len(at) == len(pairings) > 2 else at for w, at in groups.items()}
    if parts := [f"{word} at {', '.join(each)}" for word, each in groups.items() if each]:
        text = "; ".join(
            part.replace("same", "the same", part.startswith("same")) for part in parts
        )
        yield f"Against {names[0]}, {names[system]} is {text}."
    for pairing, contrast in own:
        if contrast.standing == "not_comparable":
            yield f"No winner at {pairing.name}: the requests differ ({_listed(contrast.load)})."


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
    lead, low, high = advantage(ratio)
    if lead is None:
        return f"{ahead} is ahead of {behind} in {quantity.label} ({values})"
    is_bound = any(score.bound for score in _scores(pairing, ratio, system))
    times = f"{'at least ' * is_bound}{times_text(lead)} times"
    sure = f"95% interval: {span_text(low, high)}; {values}"
    if quantity.key.endswith("_s"):  # A rate or a time.
        return f"{ahead} is {times} faster than {behind} in {quantity.label} ({sure})"
    return f"{ahead} is {times} ahead of {behind} in {quantity.label} ({sure})"


def _values(pairing: Pairing, ratio: Ratio, system: int) -> str:
    return "from {} to {}".format(*(score.text() for score in _scores(pairing, ratio, system)))


def _scores(pairing: Pairing, ratio: Ratio, system: int) -> list[Score]:
    return [score for n in (0, system) if (score := pairing.score(n, ratio.figure))]


def _listed(keys: Sequence[str]) -> str:
    more = len(keys) - _LISTED_SETTINGS
    return ", ".join(keys[:_LISTED_SETTINGS]) + (f" and {more:,} more" if more > 0 else "")
