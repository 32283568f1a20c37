"""Who is ahead, by how much, and how sure that is, in a few words."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from raydlio.analysis.ranking import Lead
from raydlio.analysis.ratios import Ratio
from raydlio.results.summary import Score
from raydlio.units import counted

TIMES = "\N{MULTIPLICATION SIGN}"
Times = tuple[float | None, float | None, float | None]


@dataclass(frozen=True)
class Call:
    """A row's verdict in words, and how sure it is."""

    verdict: str
    sure: str
    span: str = ""
    """Of a clear lead: the ratio's range alone, where there is no room for `sure`."""
    is_in_doubt: bool = False


def call_of(lead: Lead, best: Score, rival: Score, names: Sequence[str]) -> Call:
    ratio, (times, low, high) = lead.ratio, advantage(lead.ratio)
    ahead, behind = names[lead.best], names[lead.rival]
    span = span_text(low, high, TIMES)
    if lead.winner is not None:
        over = f" over {_briefly(behind)}" * (len(names) > 2)
        if not times:
            return Call(f"{ahead} is ahead", f"a clear lead{over}")
        least = "at least " * (best.bound in ("at least", "at most") or rival.bound == "fewer than")
        least = least or "up to " * (rival.bound == "at least")
        verdict = f"{ahead}: {least}{times_text(times)}{TIMES} {_comparative(best)}"
        return Call(verdict, f"a clear lead{over}: {span}", span)
    who = f"{_briefly(ahead)} and {_briefly(behind)}: " * (len(names) > 2)
    if not best.mean and not rival.mean and best.quantity.better == "higher":
        return Call("No winner", "alike for both" if len(names) == 2 else "alike for all")
    if lead.unlike:
        what = lead.unlike[0].removesuffix("_s").removesuffix("_bytes").replace("_", " ")
        return Call("No winner", f"{who}they differ in {what}")
    if ratio.reason or ratio.finding == "lower_bound":
        return Call("No winner", who + (ratio.reason or "only a bound is known"))
    if ratio.finding == "within_noise":
        return Call("The same", who + span)
    runs = f"; {ratio.runs_to_settle} runs would tell" * bool(ratio.runs_to_settle and not who)
    return Call("No clear winner", f"{_briefly(ahead)} over {_briefly(behind)}: {span}{runs}")


def headline_of(rows: Sequence[tuple[Lead | None, Call]], names: Sequence[str]) -> str:
    won = [(lead, call) for lead, call in rows if lead and lead.winner is not None]
    if not won:
        if rows and all(lead and lead.ratio.finding == "within_noise" for lead, _ in rows):
            return "The same in every figure" if len(names) == 2 else "The best are the same"
        return "No system is clearly ahead" + " of all the others" * (len(names) > 2)
    (first, most), *others = Counter(lead.best for lead, _ in won).most_common()
    share = f"{most:,} of {counted(len(rows), 'figure')}"
    if most == len(rows):
        share = {1: "the one figure", 2: "both figures"}.get(most, f"all {most:,} figures")
    text = f"{names[first]} is ahead in {share}"
    text += "".join(f", {names[system]} in {count:,}" for system, count in others)
    known = [advantage(lead.ratio) for lead, _ in won]
    if not others and (times := [each for each, _, _ in known if each]):
        ends = dict.fromkeys(times_text(each) + TIMES for each in (min(times), max(times)))
        text += f", by {' to '.join(ends)}" + " or more" * any(not high for _, _, high in known)
    doubts = sum(call.is_in_doubt for _, call in won)
    return text + f" ({doubts:,} in doubt)" * bool(doubts)


def advantage(ratio: Ratio) -> Times:
    """The ratio and its two ends, turned so that the larger side is on top."""
    if ratio.ratio is None or ratio.ratio >= 1:
        return ratio.ratio, ratio.low, ratio.high
    return 1 / ratio.ratio, ratio.high and 1 / ratio.high, ratio.low and 1 / ratio.low


def times_text(times: float) -> str:
    return f"{times:,.0f}" if times >= 10 else f"{times:.1f}" if times >= 1.5 else f"{times:.2f}"


def span_text(low: float | None, high: float | None, sign: str = "") -> str:
    if low and high:
        return f"{times_text(low)} to {times_text(high)}{sign}"
    if low:
        return f"{times_text(low)}{sign} or more"
    return f"{times_text(high)}{sign} or less" if high else ""


def _briefly(name: str) -> str:
    """A system's letter, such as "[A]", or its whole name if it has none."""
    return letter[0] if (letter := re.match(r"\[[A-Z]\](?= )", name)) else name


def _comparative(score: Score) -> str:
    if score.key.startswith("max_"):
        return "as many"
    if score.key.endswith("_s"):  # A rate or a time.
        return "faster"
    return "lower" if score.quantity.better == "lower" else "higher"
