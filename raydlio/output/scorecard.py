"""A buyer's questions, with each system's answers. The page, the terminal and the CSV show this."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import get_args

from raydlio.analysis.ranking import Lead, lead_in
from raydlio.output.leads import Call, call_of, headline_of
from raydlio.output.plain_words import cause_text, caveats_of, in_sentence, label_of, limit_of
from raydlio.results.figures import MAX_ACCELERATORS, READ_RATE, THROUGHPUT, Quantity, Question
from raydlio.results.summary import NOT_RUN, Score, Summary
from raydlio.results.troubles import troubles

Part = tuple[str, Sequence[Summary | None]]
"""A workload's name, and each system's summary of it."""

_ASKS = {
    "Raw speed": "How fast does it read and write?",
    "Training": "How many accelerators can it feed?",
    "Checkpoints": "How long do a save and a restore take?",
    "Inference": "How soon is a model ready, and how much can it serve?",
}
_LONGEST_NAME = 18
FLATTERED = "flattered"


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One figure of one system."""

    system: int
    summary: Summary | None
    score: Score | None

    @property
    def text(self) -> str:
        if self.score:
            return self.score.text()
        if not self.summary or self.summary.answer.startswith(NOT_RUN):
            return NOT_RUN
        return {"completed": "Not measured", "failed": "Failed"}.get(
            self.summary.status, "Interrupted"
        )

    @property
    def is_broken(self) -> bool:
        return bool(self.summary and self.summary.status != "completed")

    @property
    def is_flattered(self) -> bool:
        warnings = self.summary.warnings if self.summary else ()
        return bool(self.score and self.score.mean) and any(each.flatters for each in warnings)

    @property
    def doubts(self) -> list[str]:
        """A word or two for each reason not to take the figure as it stands."""
        found = troubles(self.summary.warnings if self.summary else ())[:1]
        return [FLATTERED] * self.is_flattered + [each.code.replace("_", " ") for each in found]


@dataclass(frozen=True, kw_only=True)
class Row:
    part: int
    part_name: str
    quantity: Quantity | None
    """None if no system has any figure of the part."""
    label: str
    subject: str
    cells: Sequence[Cell]
    lead: Lead | None
    call: Call

    @property
    def winner(self) -> int | None:
        return self.lead.winner if self.lead else None

    @property
    def is_projected(self) -> bool:
        return any(cell.score and cell.score.projected for cell in self.cells)


@dataclass(frozen=True)
class Group:
    title: str
    ask: str
    rows: Sequence[Row]
    measure: str = ""
    """The figure's label, if all rows have the same and are named after their parts."""


@dataclass(frozen=True)
class Caveat:
    text: str
    flatters: bool


@dataclass(frozen=True, kw_only=True)
class Scorecard:
    names: Sequence[str]
    short_names: Sequence[str]
    """For rows and headlines. Where one is cut, all have their letters, as then `names` do."""
    groups: Sequence[Group]
    caveats: Sequence[Caveat]

    @property
    def rows(self) -> list[Row]:
        return [row for group in self.groups for row in group.rows]

    @property
    def headline(self) -> str:
        return headline_of([(row.lead, row.call) for row in self.rows], self.short_names)


def scorecard(parts: Sequence[Part], names: Sequence[str], tolerance_percent: float) -> Scorecard:
    short = short_names(names)
    by_title: dict[str, list[Row]] = {question: [] for question in get_args(Question)}
    for number, (name, summaries) in enumerate(parts):
        shown: Sequence[Quantity | None] = _quantities(summaries, tolerance_percent)
        for quantity in shown or [None]:
            row = _row(number, parts[number], quantity, short, tolerance_percent)
            by_title.setdefault(_question(summaries, quantity, parts) or name, []).append(row)
    return Scorecard(
        names=names if short == list(names) else _lettered(names),
        short_names=short,
        groups=[_group(title, rows) for title, rows in by_title.items() if rows],
        caveats=sorted(_caveats(parts, short), key=lambda caveat: not caveat.flatters),
    )


def scorecard_of_one(summaries: Sequence[Summary], name: str | None) -> Scorecard:
    return scorecard([(each.name, [each]) for each in summaries], [name or ""], 0)


def short_names(names: Sequence[str]) -> list[str]:
    if len(names) == 1 or all(len(name) <= _LONGEST_NAME for name in names):
        return list(names)
    return [
        name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1].rstrip()}…"
        for name in _lettered(names)
    ]


def headline_scores(scores: Sequence[Score]) -> list[Score]:
    """DLIO's throughput is one only where the bytes really read are not known."""
    judged = [score for score in scores if score.quantity.better]
    hidden = THROUGHPUT.key if any(score.key == READ_RATE.key for score in judged) else None
    marked = [s for s in judged if (s.quantity.axis or s.quantity.question) and s.key != hidden]
    return marked or [score for score in judged if not score.quantity.is_secondary] or judged


def _lettered(names: Sequence[str]) -> list[str]:
    return [
        name if name.partition(" ")[0] == letter else f"[{letter}] {name}"
        for letter, name in zip(ascii_uppercase, names, strict=False)
    ]


def _quantities(summaries: Sequence[Summary | None], tolerance_percent: float) -> list[Quantity]:
    """A suite's part shows what answers a question. Other results show their headline figures,
    and any other in which a system wins, since that can fail a gate."""
    done = [each for each in summaries if each and each.status == "completed"]
    scores = list({score.key: score for each in done for score in each.scores}.values())
    shown = headline_scores(scores)
    if any(each.name for each in done):
        asked = [score for score in shown if score.quantity.question]
        is_shared = all(any(each.score(score.key) for score in asked) for each in done)
        return [score.quantity for score in (asked if is_shared else shown)]
    leads = ((s, lead_in(s.key, summaries, tolerance_percent)) for s in scores if s not in shown)
    shown += [score for score, lead in leads if lead and lead.winner is not None]
    return [score.quantity for score in shown]


def _question(
    summaries: Sequence[Summary | None], quantity: Quantity | None, parts: Sequence[Part]
) -> str | None:
    """A part that failed everywhere goes with others of its kind."""
    own = [each for each in summaries if each]
    if quantity and not any(each.name for each in own):
        return None
    if quantity:
        return quantity.question
    alike = (s for _, each in parts for s in each if s and s.name and s.kind == own[0].kind)
    return next((q for s in alike for score in s.scores if (q := score.quantity.question)), None)


def _row(
    number: int, part: Part, quantity: Quantity | None, names: Sequence[str], tolerance: float
) -> Row:
    name, summaries = part
    cells = [
        Cell(
            system=system,
            summary=each,
            score=each.score(quantity.key)
            if each and quantity and each.status == "completed"
            else None,
        )
        for system, each in enumerate(summaries)
    ]
    lead = lead_in(quantity.key, summaries, tolerance) if quantity else None
    subjects = dict.fromkeys(cell.score.subject for cell in cells if cell.score)
    return Row(
        part=number,
        part_name=name,
        quantity=quantity,
        label=label_of(quantity) if quantity else name,
        subject=" against ".join(filter(None, subjects)),
        cells=cells,
        lead=lead,
        call=_call(cells, lead, names),
    )


def _call(cells: Sequence[Cell], lead: Lead | None, names: Sequence[str]) -> Call:
    if len(cells) == 1:
        score, summary = cells[0].score, cells[0].summary
        limit = limit_of(summary) if summary and score else ""
        is_storage = summary and summary.diagnosis and summary.diagnosis.blames_storage
        if summary and score and score.bound and is_storage and not summary.limited_by:
            limit = cause_text("unknown")  # The part's limit is that of its main figure.
        return Call("", limit and f"Limit: {in_sentence(limit)}")
    absent = [f"{names[cell.system]}: {cell.text.lower()}" for cell in cells if not cell.score]
    if not lead:
        return Call("No winner", "; ".join(absent) if len(absent) < len(cells) else "")
    best, rival = (score for n in (lead.best, lead.rival) if (score := cells[n].score))
    call = call_of(lead, best, rival, names)
    if lead.winner is not None and cells[lead.winner].is_flattered:
        return replace(call, sure=f"in doubt: its figure is {FLATTERED}", span="", is_in_doubt=True)
    return call


def _group(title: str, rows: Sequence[Row]) -> Group:
    """Each row is named by what sets it apart from the others."""
    counts = Counter(row.quantity.key for row in rows if row.quantity)
    ask = _ASKS.get(title, "")
    if len(counts) == 1 and len(rows) > 1:
        label = next(row.label for row in rows if row.quantity)
        ask = ask if MAX_ACCELERATORS.key in counts else label
        return Group(title, ask, [replace(row, label=row.part_name) for row in rows], label)
    named = []
    for row in rows:
        if row.quantity and counts[row.quantity.key] > 1:
            named.append(replace(row, label=f"{row.part_name}: {row.label}"))
        else:
            part = row.part_name if row.part_name not in (title, row.label) else ""
            named.append(replace(row, subject=": ".join(filter(None, (part, row.subject)))))
    return Group(title, ask, named)


def _caveats(parts: Sequence[Part], names: Sequence[str]) -> Iterator[Caveat]:
    """Each once, with the places where it holds, unless that is everywhere."""
    places: dict[tuple[str, bool], dict[int, list[str]]] = {}
    ran: dict[int, list[str]] = {}
    for name, summaries in parts:
        for system, summary in enumerate(summaries):
            if summary and summary.status == "completed" and summary.runs:
                ran.setdefault(system, []).append(name)
            for caveat in dict.fromkeys(caveats_of(summary) if summary else ()):
                places.setdefault(caveat, {}).setdefault(system, []).append(name)
    for (text, flatters), own in places.items():
        systems: dict[str, list[str]] = {}
        anywhere = [name for name, _ in parts if any(name in each for each in own.values())]
        for system in sorted(own):
            # A part that one system did not complete does not set that system apart.
            is_alike = own[system] == [name for name in anywhere if name in ran.get(system, ())]
            at = anywhere if is_alike else own[system]
            is_all = all(name in at for each in ran.values() for name in each)
            systems.setdefault("" if is_all else ", ".join(at), []).append(names[system])
        where = "; ".join(
            ": ".join(filter(None, (", ".join(who) * (len(who) < len(names)), what)))
            for what, who in systems.items()
        )
        said = text + f" ({where})" * bool(where) + ", which flatters the storage" * flatters
        yield Caveat(f"{said}.", flatters)
    runs = {each.runs for _, summaries in parts for each in summaries if each and each.scores} - {0}
    if 1 in runs:
        which = "Each figure is" if runs == {1} else "Some figures are"
        yield Caveat(f"{which} of one run, so the noise between runs is assumed.", False)
