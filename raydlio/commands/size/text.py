"""A size in words, for the terminal."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from raydlio.commands.size.result import Bound, CheckpointSize, Range, Size, WorkloadSize
from raydlio.output.text import table
from raydlio.results.figures import MAX_ACCELERATORS, OPERATIONS
from raydlio.units import counted, format_bytes, format_rate, format_seconds

_LIMITS = {
    "storage_bandwidth": "its bandwidth",
    "storage_metadata": "its operations on files",
    "storage_latency": "its latency",
}
Row = tuple[str, str, str]


def size_text(size: Size) -> str:
    blocks = ["\n".join([_headline(size), *(f"Doubt: {each}" for each in size.doubts)])]
    for each in size.workloads:
        rows = list(_workload_rows(each))
        blocks.append(f"{each.name}: {each.workload}\n{table(rows, '  ')}")
    for saves in size.checkpoints:
        title = (
            f"{saves.name}: a checkpoint of {saves.model}, {format_bytes(saves.checkpoint_bytes)}"
        )
        blocks.append(f"{title}\n{table(list(_checkpoint_rows(saves)), '  ')}")
    if size.ceiling_bytes_per_s:
        rate = format_rate(size.ceiling_bytes_per_s)
        blocks.append(f"Raw speed\n{table([('One system', 'measured', f'reads {rate}')], '  ')}")
    return "\n\n".join([*blocks, size.assumption])


def _headline(size: Size) -> str:
    who = counted(size.num_accelerators, "accelerator")
    if not size.workloads:
        return f"The checkpoints of {who}. For a number of systems, add a result of training."
    if size.systems is None:
        return f"These results do not tell how many systems {who} would need."
    count = counted(size.systems, "such system")
    text = f"{_systems_text(size, count)}, for {size.workload}."
    need = "needs" if size.num_accelerators == 1 else "need"
    if size.confident:
        return f"{who} {need} {text}"
    return f"{who} may need {text} Do not rely on it: see each doubt."


def _workload_rows(size: WorkloadSize) -> Iterator[Row]:
    basis = size.basis
    if (fed := size.accelerators_fed) is not None:
        text = f"feeds {_qualified(size.accelerators_fed_bound, MAX_ACCELERATORS.show(fed))}"
        text += f" (busy {size.au_bar_percent:g}% of the time)"
        if size.measured_bytes_per_s:
            text += f", at {_rates(size.measured_bytes_per_s, size.measured_operations_per_s)}"
        if limit := _LIMITS.get(size.bottleneck or ""):
            text += f"; the limit is {limit}"
        yield "One system", basis["accelerators_fed"], text
    if required := size.required_bytes_per_s:
        text = f"{_rates(required, size.required_operations_per_s)} to be always busy"
        yield "They need", basis["required_bytes_per_s"], text
    if size.systems:
        yield "Systems", basis["systems"], _systems_text(size, _count_text(size.systems))
    if size.client_hosts and (each := size.accelerators_per_host):
        count = _qualified(size.client_hosts_bound, _count_text(size.client_hosts))
        text = f"{count}, with {counted(each, 'accelerator')} each"
        if required:
            text += f" and {format_rate(required / size.client_hosts)}"
        yield "Client hosts", basis["client_hosts"], text
    yield from (("Doubt" if size.systems else "No size", "", each) for each in size.doubts)


def _checkpoint_rows(size: CheckpointSize) -> Iterator[Row]:
    rates = [
        f"{verb} {format_rate(time.measured_bytes_per_s)}"
        for verb, time in (("saves", size.save), ("loads", size.restart))
        if time
    ]
    if rates:
        yield "One system", "measured", " and ".join(rates)
    for label, time in (("Save", size.save), ("Restart", size.restart)):
        if not time:
            continue
        text = _qualified(time.bound, format_seconds(time.duration_s))
        text += _range_text(time.duration_range_s, time.bound, format_seconds)
        text += f" on {counted(size.systems, 'system')}"
        if size.systems > 1:
            text += f", or {format_seconds(time.one_system_s)} on one"
        if time.bytes > 1.05 * size.checkpoint_bytes:
            text += f"; the ranks read {format_bytes(time.bytes)} in all"
        yield label, size.basis, text
    yield from (("Note", "", each) for each in size.notes)
    yield from (("Doubt" if rates else "No time", "", each) for each in size.doubts)


def _systems_text(size: Size | WorkloadSize, count: str) -> str:
    bound = size.systems_bound
    return _qualified(bound, count) + _range_text(size.systems_range, bound, _count_text)


def _rates(bytes_per_s: float, operations_per_s: float | None) -> str:
    operations = (
        f" and {OPERATIONS.show(operations_per_s)} operations/s" if operations_per_s else ""
    )
    return format_rate(bytes_per_s) + operations


def _qualified(bound: Bound, amount: str) -> str:
    return f"{bound} {amount}".lstrip()


def _range_text(ends: Range, bound: Bound, show: Callable[[float], str]) -> str:
    low, high = (end and show(end) for end in ends)
    if bound == "at most":
        return f" (no fewer than {low})" if low else ""
    return f" ({low} to {high})" if low and high and low != high else ""


def _count_text(count: float) -> str:
    return f"{count:,.0f}"
