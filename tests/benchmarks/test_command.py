"""`python -m benchmarks`: its options, its file of figures, and the manual's tables."""

import re
import shlex
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import pytest

import raydlio
from benchmarks import __main__ as command
from benchmarks import catalog
from benchmarks.common import record, tables
from benchmarks.common.figure import Figure, beside, median_of
from benchmarks.common.options import AtLeast, Refused, options_of


def toy(
    *,
    sizes: Sequence[int] = (1, 2),
    seconds: Annotated[float, "of each round", AtLeast(0)] = 1,
    mode: Literal["fast", "slow"] = "fast",
    folder: Path | None = None,
    fail: bool = False,
):
    """A toy."""
    for size in sizes:
        yield beside(f"Size {size}", seconds, "s", "a peer", 2, at_most=1)
    if fail:
        raise Refused("it broke")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "figures.json"


@pytest.fixture
def run_toy(monkeypatch, path):
    monkeypatch.setitem(catalog.BENCHMARKS, "toy", "")
    for module in (catalog, command):
        monkeypatch.setattr(module, "load", lambda name: toy)
    return lambda words="": command.main(["run", "toy", "--figures", str(path), *words.split()])


def test_a_run_is_printed_and_recorded_without_places(run_toy, path, capsys):
    assert run_toy(f"--sizes 3 --seconds 0.5 --folder {path.parent}") == 0
    printed = "Size 3: 0.5 s; a peer: 2 s; ratio 0.25; target at most 1; met\n"
    assert capsys.readouterr().out == printed
    (run,) = record.read(path)
    assert run.command == "python -m benchmarks run toy --sizes 3 --seconds 0.5 --folder PATH"
    assert run.figures == list(toy(sizes=[3], seconds=0.5))
    assert run.machine["raydlio"] == raydlio.__version__
    assert {"cpu", "cores", "memory_gib", "kernel", "python"} <= run.machine.keys()
    assert str(path.parent) not in path.read_text()
    assert socket.gethostname() not in run.machine.values()


def test_a_missed_target_gives_status_1(run_toy, capsys):
    assert run_toy("--seconds 3") == 1
    assert "MISSED" in capsys.readouterr().out


def test_a_run_replaces_only_the_figures_that_it_measured(run_toy, path):
    def values():
        return [{each.what: each.value for each in run.figures} for run in record.read(path)]

    run_toy()
    run_toy("--sizes 2 --seconds 0")
    assert values() == [{"Size 1": 1}, {"Size 2": 0}]
    run_toy("--seconds 2")
    assert values() == [{"Size 1": 2, "Size 2": 2}]


def test_figures_from_before_a_failure_are_kept(run_toy, path):
    assert run_toy("--fail") == 2
    assert len(record.read(path)[0].figures) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--sizes 1 0", "--sizes must be a whole number above 0, not '0'"),
        ("--sizes 1.5", "--sizes must be a whole number"),
        ("--seconds -1", "--seconds must be a number of at least 0"),
        ("--seconds inf", "--seconds must be a number"),
        ("--mode quick", "--mode must be one of fast, slow"),
        ("--figures /no/such/folder.json", "cannot write"),
        (f"--figures {__file__}", "is not a file of figures"),
    ],
)
def test_a_bad_option_is_refused_before_the_run(run_toy, words, message, capsys):
    assert run_toy(words) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_each_of_several_benchmarks_gets_its_own_options():
    words = "run barrier_scale rank_memory idle_cluster --ranks 4 --steps 9"
    assert command.parse(words.split())[1] == {
        "barrier_scale": (["--ranks", "4", "--steps", "9"], {"ranks": [4], "steps": 9}),
        "rank_memory": (["--ranks", "4"], {"ranks": 4}),
        "idle_cluster": ([], {}),
    }
    with pytest.raises(Refused, match="--ranks takes one value"):
        command.parse(["run", "rank_memory", "barrier_scale", "--ranks", "4", "8"])
    with pytest.raises(Refused, match="peers needs --dlio"):
        command.parse(["run", "peers"])


def test_rounds_give_medians_and_the_range_of_the_ratio():
    rounds = [beside("a", ours, "s", "b", theirs) for ours, theirs in ((1, 4), (2, 1), (3, 6))]
    assert median_of(rounds).cells() == ("2 s", "b: 4 s", "0.5 (0.25 to 2)")


@pytest.mark.parametrize("name", catalog.BENCHMARKS)
def test_every_benchmark_loads_and_has_help(name):
    assert catalog.description(name).splitlines()[0].endswith(".")
    text = command.build_parser([name])._actions[-1].choices["run"].format_help()
    assert all(option.flag in text for option in options_of(catalog.load(name)))


def test_the_manuals_tables_are_current():
    assert not list(tables.stale_pages()), "Run: python -m benchmarks docs"


def test_a_changed_figure_changes_its_table():
    page = "a\n<!-- figures: toy -->\nold\n<!-- end of figures -->\nb\n"
    run = record.Run(benchmark="toy", options={}, date="2026-01-01", machine={"cores": 2})
    run.figures = [Figure("Time", 1234.5, "s")]
    table = "| What | raydlio |\n|---|---|\n| Time | 1,234 s |\n\n"
    source = "`python -m benchmarks run toy`: 2 cores, 2026-01-01."
    assert tables.filled(page, [run]) == page.replace("old", table + source)
    with pytest.raises(Refused, match="toy, which has no recorded figures"):
        tables.filled(page, [])


@pytest.mark.parametrize("page", tables.pages(), ids=lambda page: page.name)
def test_the_manuals_benchmark_commands_parse(page):
    for words in re.findall(r"python -m benchmarks ([^`#\n]*)", page.read_text()):
        if "NAME" not in words and "--help" not in words:
            command.parse(shlex.split(words))


def test_stale_names_the_runs_from_before_a_commit(tmp_path, monkeypatch):
    def git(*words):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        return subprocess.check_output(["git", "-C", tmp_path, *identity, *words], text=True)

    git("init", "-q")
    runs = [record.Run(benchmark="unknown", options={}, date="", machine={})]
    for name in ("before", "at", "after"):
        git("commit", "-q", "--allow-empty", "-m", name)
        machine = {"commit": git("rev-parse", "--short", "HEAD").strip()}
        runs.append(record.Run(benchmark=name, options={}, date="", machine=machine))
    monkeypatch.setattr(record, "CHECKOUT", tmp_path)
    old = record.measured_before("HEAD~1", runs)
    assert [run.benchmark for run in old] == ["unknown", "before"]
    with pytest.raises(Refused, match="not a commit"):
        record.measured_before("no-such", runs)
