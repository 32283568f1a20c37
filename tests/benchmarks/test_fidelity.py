"""The fidelity benchmark's workloads are valid, and its judgement can fail."""

import pytest

import raydlio
from benchmarks.common import record, tables
from benchmarks.common.figure import Figure
from benchmarks.fidelity import table
from benchmarks.fidelity.cells import Cell, Side
from benchmarks.fidelity.conditions import CONDITIONS
from benchmarks.fidelity.loaders import LOADERS, PIECES_PER_STEP


def side(au_percent, **changes):
    usual = {"steps": 100, "started_at": 0, "ended_at": 10, "cpu_wait_s": 0, "requests": []}
    usual |= dict.fromkeys(("bytes_read", "reads", "lookups", "files_touched_before"), 0)
    usual |= {"passed": au_percent >= 90, "bottleneck": "storage_latency"}
    return Side(au_percent=au_percent, **usual | changes)


@pytest.mark.parametrize(
    ("ours", "peer", "misses"),
    [
        (side(64), side(62.5), []),
        (side(90.5), side(89), []),
        (side(60), side(62.5), ["AU"]),
        (side(98.6), side(62.5), ["AU", "false pass"]),
        (side(70), side(62.5, cpu_wait_s=0.01), []),
        (side(98.6), side(62.5, cpu_wait_s=0.01), ["false pass"]),
        (side(62, bottleneck="unknown"), side(62), ["diagnosis"]),
        (side(62), side(62, steps=96), ["steps"]),
    ],
)
def test_a_cell_is_judged(ours, peer, misses):
    cell = Cell(loader="a", condition="b", causes=["storage_latency"], ours=ours, peer=peer)
    assert cell.misses == misses
    assert ("missed" in table.row(cell)) == bool(misses)
    assert table.figure(cell).met == (not misses)


def test_the_totals_count_the_cells_to_which_each_applies():
    same = {"loader": "a", "condition": "b", "causes": ["storage_latency"], "judges_traffic": True}
    traffic = {"bytes_read": 100, "reads": 10}
    cells = [
        Cell(ours=side(99, **traffic), peer=side(98, **traffic), **same),
        Cell(ours=side(95, **traffic), peer=side(60, **traffic), **same),
        Cell(ours=side(60, bytes_read=150, reads=20), peer=side(70, **traffic), **same),
    ]
    values = [figure.value for figure in table.totals(cells)]
    assert values == ["2 of 3", "1 of 1", "1 of 3", 50, "1.00 to 2.00"]


def test_a_row_that_was_measured_later_keeps_its_own_date(tmp_path):
    path, total = tmp_path / "figures.json", Figure("Cases", "1 of 1")
    for name, date, more in (("a", "2026-01-01", [total]), ("b", "2026-02-02", [])):
        figures = [Figure(f"AU, {name}, tail", 60, peer_value=61, passed=True), *more]
        run = record.Run(benchmark="fidelity", options={}, date=date, machine={}, figures=figures)
        record.add(run, path)
    lines = tables.LAYOUTS["fidelity-grid"](record.read(path)).splitlines()
    rows = {"| `a` | 60.0 / 61.0 | 1 |", "| `b` | 60.0 / 61.0 | 2 |", "| Cases | 1 of 1 | 1 |"}
    assert rows <= set(lines)
    assert [(line[0], line[-11:-1]) for line in lines[-2:]] == [
        ("1", "2026-01-01"),
        ("2", "2026-02-02"),
    ]


@pytest.mark.parametrize("loader", LOADERS, ids=lambda loader: loader.name)
@pytest.mark.parametrize("steps", [40, 100])
def test_every_fault_occurs_in_every_workload(loader, steps):
    workload = raydlio.Workload.from_dict(loader.keys(1, steps))
    with_one_file_each = workload.reader.read_threads * loader.pieces_per_file // PIECES_PER_STEP
    planned = raydlio.plan(workload, num_accelerators=1).steps_per_epoch
    assert planned == pytest.approx(max(steps, with_one_file_each), abs=5)
    sizes = {f"train/{number:04}": 4096 for number in range(workload.dataset.num_files_train)}
    behaviours = {condition.name: condition.behaviour(loader, sizes) for condition in CONDITIONS}
    assert behaviours["tail"].slow_places
    assert behaviours["freezes"].freezing_places
