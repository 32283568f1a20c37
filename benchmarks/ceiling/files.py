"""`raydlio io` beside fio, in turns on the same cores, files, sizes and depth.

Both use O_DIRECT, Linux AIO and huge pages, and both sync their writes. fio neither checks what it
reads nor makes new bytes for each write.

Before its timing, fio looks up each name that it will create, so the kernel knows that it is free.
raydlio does not. `create` is therefore also compared with a fio whose folder is made anew after
that.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, get_args

from benchmarks.ceiling.turns import in_a_run, in_turns
from benchmarks.common.figure import beside, median_of
from benchmarks.common.fio import ON_A_HUGE_PAGE, fio_totals
from benchmarks.common.options import require_programs, require_space
from raydlio.units import GIB, MIB, counted

Part = Literal["large", "small", "metadata"]
FILE_BYTES, SMALL_FILES = 2 * GIB, 100_000
ENGINES = {"create": "filecreate", "stat": "filestat", "delete": "filedelete"}


def fio(*words, cwd=None):
    """The operations a second of all jobs, and the CPU seconds for each."""
    job = fio_totals(ON_A_HUGE_PAGE, *words, cwd=cwd)
    moved = job["write"] if job["write"]["total_ios"] else job["read"]
    cpu_s = (job["usr_cpu"] + job["sys_cpu"]) / 100 * job["job_runtime"] / 1000
    return moved["iops"], cpu_s / moved["total_ios"]


def data_pairs(folder, tests, ranks, depth, seconds, rounds):
    def fio_on_our_files(test):
        words = [f"--rw={test}", "--bs=4k" if test == "randread" else "--bs=1m", "--direct=1"]
        words += ["--ioengine=libaio", f"--iodepth={depth}", "--norandommap", "--end_fsync=1"]
        # The first page stays, as the proof that the file is raydlio's to remove.
        words += ["--offset=1m", "--time_based", f"--runtime={seconds}"]
        for path in sorted(folder.glob("raydlio-io-*/*.bin")):
            words += [f"--name={path.stem}", f"--filename={path}"]
        return fio(*words)

    def work(tester):
        while tester.stored_bytes < ranks * FILE_BYTES:
            tester.fill()
        return {
            test: list(
                in_turns(lambda t=test: tester.data(t), lambda t=test: fio_on_our_files(t), rounds)
            )
            for test in tests
        }

    given = {"num_processes": ranks, "depth": depth, "duration": seconds, "file_size": FILE_BYTES}
    return in_a_run(work, data_dir=folder, **given)


def large(folder, ranks, seconds, rounds):
    found = data_pairs(folder, ("read", "write"), ranks, 8, seconds, rounds)
    for test, pairs in found.items():
        what = f"`{test}`, 1 MiB, 8 deep, {counted(ranks, 'rank')}"
        yield median_of(
            beside(what, ours.bytes_per_s / MIB, "MiB/s", "fio", per_s, at_least=0.95)
            for ours, (per_s, _) in pairs
        )


def small(folder, ranks, seconds, rounds):
    pairs = data_pairs(folder, ["randread"], ranks, 32, seconds, rounds)["randread"]
    what = f"`randread`, 4 KiB, 32 deep, {counted(ranks, 'rank')}"
    yield median_of(
        beside(what, ours.operations_per_s, "a second", "fio", per_s, at_least=0.9)
        for ours, (per_s, _) in pairs
    )
    what += ", CPU time for each"
    yield median_of(
        beside(what, ours.cpu_s_per_operation * 1e6, "µs", "fio", cpu_s * 1e6, at_most=1.5)
        for ours, (_, cpu_s) in pairs
    )


def fio_on_new_files(folder, ranks):
    """The operations a second of each engine. `cold` is that of `create` with no look-ups first."""

    def rate(engine, in_new_folder=False):
        words = [f"--ioengine={engine}", f"--nrfiles={SMALL_FILES}", "--filesize=4k", "--bs=4k"]
        words += ["--openfiles=1", "--fallocate=none", "--create_on_open=1"]
        words += ["--file_service_type=sequential"]
        for rank in range(ranks):
            words += [f"--name={rank}", f"--directory={rank}"]
            words += [f"--exec_prerun=rmdir {rank}; mkdir {rank}"] * in_new_folder
        return fio(*words, cwd=parent)[0]

    with tempfile.TemporaryDirectory(dir=folder) as parent:
        for rank in range(ranks):
            Path(parent, str(rank)).mkdir()
        rates = {name: rate(engine) for name, engine in ENGINES.items()}
        return rates | {"cold": rate(ENGINES["create"], in_new_folder=True)}


def metadata(folder, ranks, seconds, rounds):
    def work(tester):
        return list(in_turns(tester.metadata, lambda: fio_on_new_files(folder, ranks), rounds))

    given = {"num_processes": ranks, "depth": 1, "duration": 2 * seconds, "tests": "metadata"}
    pairs = in_a_run(work, data_dir=folder, **given)
    for theirs_name in ("cold", *ENGINES):
        name = theirs_name.replace("cold", "create")
        what = f"`{name}`, 1 thread, {counted(ranks, 'rank')}"
        what += ", with no look-ups beforehand" * (theirs_name == "cold")
        yield median_of(
            beside(
                what, part.operations_per_s, "a second", "fio", theirs[theirs_name], at_least=0.8
            )
            for ours, theirs in pairs
            for part in ours.parts
            if part.name == name
        )


def measure(
    *,
    folder: Annotated[Path, "on the disk to use"] = Path(),
    only: Sequence[Part] = get_args(Part),
    ranks: Sequence[int] = (1, 2),
    seconds: Annotated[int, "of each turn"] = 2,
    rounds: int = 7,
):
    require_programs("fio")
    require_space(folder, 5 * max(ranks) * FILE_BYTES)
    parts = {"large": large, "small": small, "metadata": metadata}
    with tempfile.TemporaryDirectory(dir=folder) as own:
        for name in only:
            for count in ranks:
                yield from parts[name](Path(own).resolve(), count, seconds, rounds)
