"""How a suite is shown."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from raydlio.output.scorecard import scorecard_of_one
from raydlio.output.scorecard_text import part_lines
from raydlio.output.text import table
from raydlio.results.figures import Quantity
from raydlio.results.kinds import Kind
from raydlio.results.summary import Summary
from raydlio.results.troubles import BREAKDOWNS, describe
from raydlio.results.view import Row, Table, Tone, Verdict, View
from raydlio.runner.fitting import UNSIZED
from raydlio.studies.suite.result import Suite
from raydlio.units import counted, format_bytes, format_seconds

_LISTED_HOSTS = 8
_RESUME = "Add --resume to the same command to run the rest."


def view(result: Suite) -> View:
    card = scorecard_of_one(result.parts, result.label)
    caveats = [("" if n else "Caveats", each.text) for n, each in enumerate(card.caveats)]
    verdict = _verdict(result)
    if any(warning.code == "failed_before" for warning in result.warnings):
        tone = "plain" if verdict.tone == "good" else verdict.tone
        headline = f"Resumed after a failure. {verdict.headline}"
        verdict = replace(verdict, tone=tone, headline=headline)
    return View(
        result=result,
        title="storage evaluation" if result.label else "Storage evaluation",
        verdict=verdict,
        figures=[
            score.figure()._replace(quantity=_named(part.name, score.quantity))
            for part in result.parts
            for score in part.scores
        ],
        settings={"data_dir": result.data_dir}
        | {key: getattr(result.plan, key) for key in ("time_budget_s", "space_budget_bytes")},
        place=result.data_dir,
        num_hosts=len(result.hosts) or None,
        preface=f"{table(list(part_lines(card)), '  ')}\n",
        footer=[
            *caveats,
            ("Used", _used(result)),
            *[("Next", _RESUME)] * (result.status == "interrupted"),
            ("Page", f"raydlio report {result.results_path}"),
        ],
        tiles=(),
        system=list(_system(result)),
        tables=[
            Table("Method", ("Part", "How it was measured"), list(_method(result)), folded=True)
        ],
        commands=[result.command],
        parts=[run.results_path for run in result.runs],
        summaries=result.parts,
    )


SUITE = Kind("suite", Suite, view)


def _named(part: str, quantity: Quantity) -> Quantity:
    key, label = f"{part}.{quantity.key}", f"{part}: {quantity.label}"
    return replace(quantity, key=key, label=label, axis=None)


def _verdict(result: Suite) -> Verdict:
    """A failure, an outage or a slowdown in any run comes first."""
    verdict = _outcome(result)
    said = [f"{part.name} failed" for part in result.parts if part.status == "failed"]
    said += (
        f"{part.name} had {named}" for part in result.parts if (named := describe(part.warnings))
    )
    tone: Tone = "plain" if said and verdict.tone == "good" else verdict.tone
    return replace(verdict, tone=tone, headline=". ".join([*said, verdict.headline]))


def _outcome(result: Suite) -> Verdict:
    done = [part for part in result.parts if part.status == "completed"]
    if result.status != "completed":
        headline = f"Unfinished: {len(done)} of {len(result.parts)} parts completed"
        if len(done) == len(result.parts):
            headline = "Unfinished: every part has its figures, but the suite did not end"
        return Verdict("broken", headline, [_RESUME])
    if poor := [part for part in done if part.tone == "poor"]:
        names = {p.name: p.name + f" ({p.shortfall})" * p.is_uneven for p in poor}
        starved = [names[part.name] for part in poor if _blames_storage(part)]
        unclear = [name for name in names.values() if name not in starved]
        said = [f"Too slow for: {', '.join(starved)}"] * bool(starved)
        said += [
            f"Fell short, but the storage was not shown to be the cause: {', '.join(unclear)}"
        ] * bool(unclear)
        return Verdict("poor", ". ".join(said))
    every = {1: "1 workload", 2: "both workloads"}.get(len(done), f"all {len(done)} workloads")
    headline = f"Serves {every}"
    if doubtful := [part.name for part in done if any(w.flatters for w in part.warnings)]:
        return Verdict("plain", f"{headline}, but is flattered in: {', '.join(doubtful)}")
    return Verdict("good", headline)


def _blames_storage(part: Summary) -> bool:
    causes = (part.diagnosis.bottleneck, *part.diagnosis.also) if part.diagnosis else ()
    is_named = any(cause.startswith("storage_") for cause in causes)
    return is_named or any(warning.code in BREAKDOWNS for warning in part.warnings)


def _used(result: Suite) -> str:
    plan = result.plan
    unsized = ", ".join(part.name for part in result.parts if UNSIZED in part.warnings)
    return (
        f"{format_seconds(result.elapsed_s)} of {format_seconds(plan.time_budget_s)}; at most "
        f"{format_bytes(result.peak_bytes)} of {format_bytes(plan.space_budget_bytes)}"
    ) + (f", not counting {unsized}" if unsized else "")


def _system(result: Suite) -> Iterator[Row]:
    yield "Storage", result.data_dir
    for facts in result.storage[:1]:
        known = (facts.filesystem, facts.source, facts.mount_options, *facts.endpoints)
        yield "Reached as", ", ".join(filter(None, known))
    described = [
        f"{host.name}: {counted(host.cpus, 'CPU')}, {format_bytes(host.memory_bytes)}, "
        f"Linux {host.kernel}"
        for host in result.hosts[:_LISTED_HOSTS]
    ]
    more = len(result.hosts) - len(described)
    yield "Clients", "; ".join(described) + (f"; and {more:,} more" if more else "")
    yield "Budget used", _used(result)


def _method(result: Suite) -> Iterator[Row]:
    for planned, part in zip(result.plan.parts, result.parts, strict=True):
        facts = [planned.description, part.method]
        if part.data_bytes:
            facts.append(f"{counted(part.runs, 'run')} on {format_bytes(part.data_bytes)} of data")
        yield part.name, "; ".join(filter(None, facts)) + "."
    yield (
        "All",
        "A simulated accelerator reads what a real one would, and sleeps for its compute time. It "
        "is fed if it stays busy for the workload's share of the time. Each figure is the mean of "
        "its runs. Its range is their 95% interval, with an allowance for the noise that few runs "
        "cannot show.",
    )
