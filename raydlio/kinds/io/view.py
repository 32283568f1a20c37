"""How the result of `io`, and its plan, are shown."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from raydlio.config.locations import is_object_location
from raydlio.kinds.io.charts import charts
from raydlio.kinds.io.diagnosis import is_cached, main_test, slow_fact
from raydlio.kinds.io.figures import figures_of, rate_text
from raydlio.kinds.io.plan import MOST_RANKS_A_HOST, IoPlan
from raydlio.kinds.io.requirements import Requirement
from raydlio.kinds.io.result import Fed, IoFigures, IoResult, IoTest
from raydlio.metrics.health import named
from raydlio.output.text import host_list, table
from raydlio.results.view import Row, Table, Timeline, Verdict, View
from raydlio.units import counted, format_bytes, format_rate, format_seconds, three_digits

_HEAD = ("Test", "Block", "Depth", "Rate", "Ops/s", "p50", "p99", "p99.9", "Limit")
_LIMITS = {
    "storage": "levels off",
    "clients": "clients' CPU",
    "depth": "grows with depth",
    "hosts": "grows with hosts",
    "unknown": "",
}
_SETTINGS = ("duration_s", "depth", "block_bytes", "random_block_bytes", "write_share")
_FILES = ("file_bytes", "shared_file", "direct")
_PASSES_TO_MENTION = 1.5


def view(result: IoResult) -> View:
    plan, found = result.plan, result.io
    is_complete = result.status == "completed"
    lines = [_line(each) for test in found.tests for each in test.parts or [test]]
    settings = {key: getattr(plan, key) for key in (*_SETTINGS, *_FILES)}
    return View(
        result=result,
        title=f"io on {result.data_dir}",
        verdict=_verdict(found) if is_complete else Verdict("broken", ""),
        figures=figures_of(found, plan.duration_s),
        settings={"data_dir": result.data_dir, "tests": ",".join(plan.tests), **settings},
        place=result.data_dir,
        hosts=plan.hosts,
        preface=f"{table([_HEAD, *lines], '  ')}\n" if lines else "",
        rows=list(_rows(result)) if is_complete else [],
        charts=charts(result),
        tables=_tables(result, lines),
        timeline=_timeline(result),
        shortfall=slow_fact(found.slow_hosts[0])
        if found.slow_hosts and found.meets_requirements
        else "",
        is_lower_bound=is_complete and main_test(found).is_lower_bound,
    )


def plan_summary(plan: IoPlan, location: str, knows_ranks: bool, names_hosts: bool) -> str:
    depth = f"{plan.depth} a rank" if plan.depth else "found for each test, in trials of a second"
    hosts = host_list(plan.hosts)
    if not knows_ranks:
        which = named([host.name for host in plan.hosts]) if names_hosts else "all of the cluster"
        hosts = f"{which}. One with no count gets a rank for each core, up to {MOST_RANKS_A_HOST}"
    rows = [
        ("Hosts", hosts),
        ("Tests", f"{', '.join(plan.tests)}; {format_seconds(plan.duration_s)} each"),
        ("Depth", depth),
    ]
    if plan.has_large_files:
        sizes = {test: plan.request_bytes(test) for test in plan.tests if test != "metadata"}
        rows.append(("Blocks", ", ".join(f"{t} {format_bytes(size)}" for t, size in sizes.items())))
        rows.append(
            ("Stores", f"at most {format_bytes(plan.file_bytes)} a rank, if the run finds room")
        )
    return f"io on {location}\n{table(rows, '  ')}"


def _verdict(found: IoFigures) -> Verdict:
    main = [test for test in found.tests if test.name in ("write", "read")] or found.tests[:2]
    rates = ", ".join(f"{test.name} {rate_text(test)}" for test in main)
    slow = f"; slow: {named([each.host for each in found.slow_hosts])}" * bool(found.slow_hosts)
    if missed := [each for each in found.requirements if not each.met]:
        return Verdict(
            "poor", f"Not accepted: {'; '.join(_against(r, found) for r in missed)}{slow}"
        )
    if found.meets_requirements:
        return Verdict("good", f"Accepted: {rates}{slow}")
    if found.requirements:  # The failed requests or the outage are added to this.
        return Verdict("poor", f"Not accepted{slow}: the rates were reached")
    return Verdict("poor" if slow else "plain", f"{rates[0].upper()}{rates[1:]}{slow}")


def _against(required: Requirement, found: IoFigures) -> str:
    test, show = found.test(required.name), required.show
    if test and is_cached(test):
        return f"{required.name} came from the clients' memory"
    return f"{required.name} gave {show(required.measured_per_s or 0)} of {show(required.per_s)}"


def _line(test: IoTest) -> tuple[str, ...]:
    latency = test.latency
    times = (latency.p50_s, latency.p99_s, latency.p999_s) if latency else (0, 0, 0)
    return (
        test.name,
        format_bytes(test.block_bytes) if test.block_bytes else "",
        str(test.depth),
        format_rate(test.bytes_per_s) if test.block_bytes else "",
        three_digits(test.operations_per_s),
        *(format_seconds(float(f"{each:.2g}")) for each in times),
        "clients' memory" if is_cached(test) else _LIMITS[test.limit],
    )


def _rows(result: IoResult) -> Iterator[Row]:
    plan, found = result.plan, result.io
    apart = "; some have a storage of their own, and the rates add up" * plan.separate_storages
    yield "Hosts", host_list(plan.hosts) + apart
    for test in (test for test in found.tests if test.by_hosts):
        show = format_rate if test.name != "randread" else lambda per_s: f"{three_digits(per_s)}/s"
        points = (
            f"{p.count:,}: {show(p.operations_per_s if test.name == 'randread' else p.bytes_per_s)}"
            for p in test.by_hosts
        )
        end = f"levels off at {test.enough_hosts:,}" if test.enough_hosts else "still growing"
        yield f"{test.name.capitalize()} by hosts", f"{', '.join(points)}; {end}"
    if plan.has_large_files:
        yield "Files", _files(result)
    if result.retries:
        yield "Retries", f"{counted(result.retries, 'request')} had to be repeated"
    for place, each in enumerate(found.requirements):
        met = "met" if each.met else "NOT met"
        yield "" if place else "Required", f"{_against(each, found)}: {met}"
    by_type: dict[str, list[str]] = {}
    for fed in found.feeds:
        by_type.setdefault(fed.accelerator_type, []).append(f"{fed.model} {_accelerators(fed)}")
    if by_type:
        yield "Could feed", "at most so many accelerators of each type and preset:"
    for name, models in sorted(by_type.items()):
        yield "", f"{name}: {', '.join(models)}"


def _files(result: IoResult) -> str:
    plan, found = result.plan, result.io
    where = "one shared file" if plan.shared_file else "a file for each rank"
    if plan.whole_files:
        pieces = "objects" if is_object_location(result.data_dir) else "files"
        where = f"{pieces} of {format_bytes(plan.block_bytes)}"
    text = f"{format_bytes(found.stored_bytes)} in all, in {where}"
    if result.storage and (mount := result.storage[0]).mount_point:
        text += f", on {mount.filesystem} at {mount.mount_point}"
    if plan.direct:
        text += ", with O_DIRECT"
    elif not plan.whole_files:
        text += ", which lacks O_DIRECT, so each write was synced"
    read = found.test("read")
    if read and read.passes and read.passes >= _PASSES_TO_MENTION:
        is_full = found.stored_bytes == plan.ranks * plan.file_bytes
        more = "; raise --file-size to outgrow it" if is_full else ""
        passes = three_digits(read.passes)
        text += f". Read {passes} times over, which the storage's own cache may help{more}"
    return text


def _accelerators(fed: Fed) -> str:
    return (
        f"{int(fed.accelerators):,}"
        if fed.accelerators >= 1
        else three_digits(float(f"{fed.accelerators:.1g}"))
    )


def _tables(result: IoResult, lines: Sequence[Sequence[str]]) -> Iterator[Table]:
    found = result.io
    if lines:
        caption = "Depth is the requests in flight on each rank. p50 to p99.9 are their latencies."
        yield Table("Tests", _HEAD, lines, range(1, 8), caption)
    if found.requirements:
        met = [(_against(r, found), "met" if r.met else "NOT met") for r in found.requirements]
        yield Table("Required", ("Rate", "Verdict"), met)
    if len(result.plan.hosts) > 1 and found.tests:
        yield _host_table(found)
    if found.feeds:
        rows = [(f.model, f.accelerator_type, _accelerators(f), f.limited_by) for f in found.feeds]
        yield Table(
            "Accelerators that such rates could feed",
            ("Workload", "Accelerator", "At most", "Limited by"),
            rows,
            (2,),
            "At each preset's bar for accelerator utilization. `find-max` finds the real number.",
        )


def _host_table(found: IoFigures) -> Table:
    columns: dict[str, list[str]] = {}
    for test in (each.parts[0] if each.parts else each for each in found.tests):
        columns[test.name] = [rate_text(test, host.operations_per_s) for host in test.hosts]
        if test.by_hosts:
            alone = (host.alone_operations_per_s for host in test.hosts)
            columns[f"{test.name}, alone"] = [rate_text(test, r) if r else "" for r in alone]
        names = [host.host for host in test.hosts]
    rows = list(zip(names, *columns.values(), strict=True))
    return Table("Each host", ("Host", *columns), rows, range(1, len(columns) + 1))


def _timeline(result: IoResult) -> Timeline | None:
    """Single requests are too many to keep, so a trace shows the intervals."""
    if not (rows := result.intervals):
        return None
    import pyarrow as pa

    rows = rows.rename_columns({"test": "operation"})
    zeros = pa.repeat(0, len(rows))
    return Timeline(rows.append_column("rank", zeros).append_column("lane", zeros))
