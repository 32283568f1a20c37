"""`io` on real folders and mounts. Threads stand in for ranks."""

import errno
import os
import shutil
import subprocess
import threading
import time
from pathlib import Path
from unittest.mock import DEFAULT, patch

import pytest

import raydlio
from raydlio.cli.main import main
from raydlio.errors import StorageError, WrongBytesError
from raydlio.kinds.io import rank as tasks
from raydlio.kinds.io.driver import Io
from raydlio.kinds.io.settings import IoSettings
from raydlio.kinds.io.tester import Tester as IoTester
from raydlio.output.terminal import summary
from raydlio.runner.workspace import Workspace
from raydlio.storage.aio import KernelQueue
from raydlio.units import KIB, MIB
from raydlio.workspace.lease import Lease
from tests.support import jobs, storages
from tests.support.delays import Behaviour, Spell
from tests.support.ranks import ThreadGroup, run_on
from tests.support.slow_filesystem import require_fuse, slow_filesystem

SMALL = {"duration": 0.05, "file_size": 4 * MIB, "depth": 2}
FLAGS = "io --data-dir d -np 1 --duration 0.05 --file-size 4MiB --depth 2"


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(group=None, **given):
    group = group or ThreadGroup(1)
    return run_on(
        group, Io(IoSettings(**{"data_dir": "d", "num_processes": group.ranks, **SMALL} | given))
    )


def before(test, action):
    """Patches the run, so that `action(files)` comes just before this test."""
    data = IoTester.data

    def acting(tester, name):
        if name == test:
            action(sorted(Path("d").glob("raydlio-io-*/*.bin")))
        return data(tester, name)

    return patch.object(IoTester, "data", acting)


@pytest.mark.parametrize("shared_file", [False, True])
def test_every_test_runs_and_nothing_is_left(shared_file):
    seen = []
    with before("read", seen.extend):
        result = run(ThreadGroup(2, 1), shared_file=shared_file)
    assert len(seen) == (1 if shared_file else 3)
    found = result.io
    assert [test.name for test in found.tests] == ["write", "read", "randread", "mixed", "metadata"]
    assert [test.block_bytes for test in found.tests] == [MIB, MIB, 4 * KIB, MIB, 0]
    for test in (*found.tests, *found.test("metadata").parts):
        assert test.operations_per_s > 0
        assert 0 < test.latency.p50_s <= test.latency.p99_s <= test.latency.max_s
    assert found.test("create").operations >= found.test("delete").operations > 0
    assert result.plan.crosses_hosts
    assert not Path("d").exists()


def test_a_users_files_stay():
    Path("d/raydlio-io-000000000000").mkdir(parents=True)
    mine = [Path("d/mine"), Path("d/raydlio-io-000000000000/rank0.bin")]
    for path in mine:
        path.write_text("mine")

    def replace_one(files):
        files[-1].write_bytes(b"mine" * 2000)
        mine.append(files[-1])

    with before("read", replace_one), pytest.raises(WrongBytesError):
        run(tests="write,read")
    assert {path for path in Path("d").rglob("*") if path.is_file()} == set(mine)


def test_each_host_reads_the_files_of_another():
    read, open_file = set(), os.open

    def noting(path, flags, *more):
        if str(path).endswith(".bin") and flags & os.O_DIRECT and not flags & os.O_WRONLY:
            read.add((ranks[threading.get_ident()], Path(path).stem))
        return open_file(path, flags, *more)

    def burst(context, *order, burst=tasks.burst):
        ranks[threading.get_ident()] = context.rank
        return burst(context, *order)

    ranks = {}
    with patch("os.open", noting), patch.object(tasks, "burst", burst):
        run(ThreadGroup(2, 2), tests="read")
    assert read == {(0, "rank2"), (1, "rank3"), (2, "rank0"), (3, "rank1")}


def test_hosts_with_disks_of_their_own_read_their_own():
    Path("d").mkdir()
    group = ThreadGroup(1, 1, own_disks=True)
    result = run(group, tests="read,metadata")
    assert (result.plan.separate_storages, result.plan.crosses_hosts) == (True, False)
    assert "the rates add up" in summary(result)
    assert not [path for path in Path("d").rglob("*") if path.is_file()]
    with pytest.raises(StorageError, match="leave out --shared-file"):
        run(ThreadGroup(1, 1, own_disks=True), shared_file=True)


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


DAMAGE = {
    "zeros at offset 8,192": lambda a, b: overwrite(a, 8192, bytes(4096)),
    "other bytes at offset 70,000": lambda a, b: overwrite(a, 70_000, b"12345678"),
    "other bytes at offset 4,096": lambda a, b: overwrite(a, 4096, b.read_bytes()[4096:]),
    "moved 8,192 of 1,048,576 bytes": lambda a, b: os.truncate(a, 8192),
    "does not find this file, which h1 has just written": lambda a, b: a.unlink(),
}


@pytest.mark.parametrize("has_aio", [True, False])
@pytest.mark.parametrize("said", DAMAGE)
def test_wrong_bytes_fail_the_run(said, has_aio):
    with (
        patch.dict("raydlio.storage.aio._CALLS", clear=not has_aio),
        before("read", lambda files: DAMAGE[said](*files)),
        pytest.raises(WrongBytesError, match=rf"rank0\.bin: .*{said}"),
    ):
        run(ThreadGroup(1, 1), tests="write,read", on_error="continue")
    assert not Path("d").exists()


@pytest.mark.parametrize(("block_size", "offset"), [(MIB, "1,355,776"), (4 * KIB, "8,192")])
def test_a_hole_is_caught_where_there_is_no_time_to_compare_whole_reads(block_size, offset):
    hole = (int(offset.replace(",", "")), bytes(128 * KIB))
    with (
        patch("raydlio.kinds.io.bench._CHECKING_SHARE", 1e-12),
        before("read", lambda files: overwrite(files[0], *hole)),
        pytest.raises(WrongBytesError, match=f"zeros at offset {offset}"),
    ):
        run(tests="read", depth=1, duration=0.5, block_size=block_size)


@pytest.mark.parametrize("test", ["write", "mixed"])
def test_lost_writes_are_caught_where_no_test_reads_them(test):
    def losing(tester, read_back=IoTester.read_back):
        (path,) = Path("d").glob("raydlio-io-*/*.bin")
        overwrite(path, 2 * MIB, bytes(2 * MIB))
        read_back(tester)

    with patch.object(IoTester, "read_back", losing), pytest.raises(WrongBytesError, match="zeros"):
        run(tests=test, duration=1)


def test_folders_that_it_made_are_named_and_removed():
    group = ThreadGroup(1)
    run(group, data_dir="a/b/c", tests="write")
    assert "a/b/c did not exist, and is made on" in group.observer.notes[0]
    assert not Path("a").exists()


def test_a_second_run_is_refused_and_touches_nothing():
    def second(files):
        with pytest.raises(raydlio.InUseError), patch.object(Workspace, "remove") as removing:
            run(tests="metadata")
        assert not removing.called

    with before("read", second):
        assert run(tests="read").io.tests


def test_the_sync_counts():
    def slow_sync(fd, fsync=os.fsync):
        time.sleep(1 if os.readlink(f"/proc/self/fd/{fd}").endswith(".bin") else 0)
        fsync(fd)

    with patch("os.fsync", slow_sync):
        (test,) = run(tests="write").io.tests
    assert test.operations_per_s <= test.operations / 1.05


def test_mixed_has_its_share_of_writes():
    writes, prepare = [], KernelQueue.prepare

    def noting(queue, slot, offset, is_write):
        writes.append(is_write)
        return prepare(queue, slot, offset, is_write)

    with (
        before("mixed", lambda _: writes.clear()),
        patch.object(KernelQueue, "prepare", noting),
        patch.object(IoTester, "read_back"),
        patch("raydlio.kinds.io.in_place._ASLEEP_SHARE", 9),
    ):
        run(tests="mixed", write_share=0.25, block_size=4 * KIB, duration=0.3)
    assert len(writes) >= 4
    assert sum(writes) == len(writes) // 4


def test_a_folder_in_memory_passes_no_gate():
    with storages.folder_in("/dev/shm") as place:
        result = run(
            data_dir=place.roots[0], tests="write,read", require="read=1KiB/s,write=1KiB/s"
        )
    assert [(each.code, each.flatters) for each in result.warnings] == [("page_cache", True)]
    assert [each.met for each in result.io.requirements] == [False, False]
    assert not result.io.feeds
    assert "read came from the clients' memory" in summary(result)


def test_without_o_direct_the_page_cache_still_serves_nothing():
    def refusing(path, flags, *more, open_file=os.open):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "no O_DIRECT")
        return open_file(path, flags, *more)

    with patch("os.open", refusing):
        result = run(tests="write,read,randread", duration=0.3, file_size=16 * MIB)
    assert {test.queue for test in result.io.tests} == {"threads"}
    assert all((test.cached_percent or 0) < 10 for test in result.io.tests)
    assert "lacks O_DIRECT" in summary(result)


def test_a_filesystem_that_serves_within_the_submitting_call_gets_threads():
    def sleeping(queue, submit=KernelQueue.submit):
        time.sleep(0.05)
        submit(queue)

    with patch.object(KernelQueue, "submit", sleeping):
        assert run(tests="read").io.tests[0].queue == "threads"


@pytest.fixture
def mount(tmp_path):
    require_fuse()
    (tmp_path / "files").mkdir()
    with slow_filesystem(tmp_path / "files", Behaviour(), writable=True) as storage:
        yield storage


def test_one_thread_keeps_the_whole_depth_in_flight(mount):
    with before("randread", lambda _: mount.behave(Behaviour(only="raydlio-io", latency_s=1))):
        result = run(data_dir=mount.addresses[0], tests="randread", depth=64, block_size="4KiB")
    (test,) = result.io.tests
    assert (test.queue, test.operations) == ("aio", 64)
    assert test.latency.p50_s > 0.97
    assert test.operations_per_s > 4  # One at a time would give 1.
    assert [each.code for each in result.warnings] == ["cache_unknown"]


def test_failed_writes_in_the_queue_are_made_again(mount):
    failing = Behaviour(only="raydlio-io", errors=Spell(0, 0.6))
    given = {"data_dir": mount.addresses[0], "tests": "write,read", "block_size": "64KiB"}
    with before("write", lambda _: mount.behave(failing)):
        result = run(**given, on_error="continue")
    assert result.failed_requests.count == mount.harm().failed_requests > 0
    assert result.io.test("read").operations
    failing = Behaviour(only="raydlio-io", errors=Spell(0))
    with (
        before("write", lambda _: mount.behave(failing)),
        patch.object(Io, "clean_up"),
        pytest.raises(StorageError, match=r"cannot write .*rank0.bin: Input/output error"),
    ):
        run(**given)


def test_too_little_room_is_refused_before_anything_is_written():
    usage = shutil.disk_usage(".")._replace(free=6 * MIB)
    with (
        patch("shutil.disk_usage", lambda _: usage),
        patch.object(tasks, "create_file") as creating,
        pytest.raises(StorageError, match=r"2 ranks need 8 MiB, and .* has 6 MiB free"),
    ):
        run(ThreadGroup(2))
    assert not creating.called
    assert not Path("d").exists()


@pytest.mark.parametrize("remove", ["clean", "another run"])
def test_what_a_killed_run_left_is_removed(remove):
    with (
        patch.object(IoTester, "_end_round", side_effect=KeyboardInterrupt),
        patch.object(
            os, "unlink", lambda path, unlink=os.unlink: "/small/" in path or unlink(path)
        ),
        patch.object(Io, "clean_up"),
        pytest.raises(KeyboardInterrupt),
    ):
        run(tests="write,metadata", duration=0.01)
    left = sum(path.is_file() for path in Path("d").glob("raydlio-io-*/**/*"))
    assert left > 1
    if remove == "clean":
        (removed,) = raydlio.clean("d").removed
        assert (removed.what, removed.files) == ("io test", left)
    else:
        run(tests="write")
    assert not list(Path("d").iterdir())


def test_require_is_a_gate(capsys):
    with jobs.without_ray():
        assert main(f"{FLAGS} --tests write --require write=1KiB/s".split()) == 0
        assert "Accepted: write" in capsys.readouterr().out
        assert main(f"{FLAGS} --tests write --require write=9PiB/s".split()) == 3
        assert "--require fails this: Not accepted: write gave" in capsys.readouterr().err
        sweep = "--tests write --require write=9PiB/s --sweep block_size=4KiB,8KiB"
        assert main(f"{FLAGS} {sweep}".split()) == 3


def test_the_shared_verbs_take_its_results():
    Path("mix.yaml").write_text(
        "jobs:\n"
        + "".join(
            f"- {{name: {test}, kind: io, data_dir: {test}, tests: {test}, num_processes: 1,\n"
            "   depth: 1, duration: 1.5, file_size: 4MiB}\n"
            for test in ("read", "write")
        )
    )
    Path("suite.yaml").write_text(
        "jobs: [{name: io, kind: io, num_processes: 1, depth: 1, tests: write}]"
    )
    given = {"data_dir": "d", "num_processes": 1, **SMALL}
    with jobs.without_ray():
        one, other = raydlio.io(**given), raydlio.io(**given)
        mixed = raydlio.mix("mix.yaml")
        suite = raydlio.suite(data_dir="d", file="suite.yaml", time_budget=10, space_budget="8MiB")
    assert raydlio.load_result(one.results_path) == one
    assert "io_read_bytes_per_s" in str(raydlio.compare(one, other).to_dict())
    assert [[*job.alone] for job in mixed.jobs] == [
        [f"io_{n}_bytes_per_s"] for n in ("read", "write")
    ]
    assert (suite.status, suite.parts[0].data_bytes) == ("completed", 4 * MIB)
    assert main(["report", one.results_path, "-o", "p.html", "--trace", "t.json"]) == 0
    assert "Rate over time" in Path("p.html").read_text()


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "d").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "small", disk]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("mounting a tmpfs needs root")
    yield disk
    subprocess.run(["umount", "-l", disk], check=True)


def test_a_disk_that_fills_up_is_emptied_by_the_run_or_by_clean(small_disk):
    def fill():
        with pytest.raises(StorageError, match="space"):
            run(tests="write", duration=5, depth=1)

    with patch("raydlio.kinds.io.driver.require_room"):
        fill()
        assert not list(small_disk.iterdir())
        killed = patch.multiple(Lease, release=DEFAULT, _renew_until_released=DEFAULT)
        with patch.object(Io, "clean_up"), killed:
            fill()
    assert not shutil.disk_usage(small_disk).free
    with pytest.raises(raydlio.InUseError):
        raydlio.clean(small_disk)
    with jobs.without_ray(), patch("raydlio.workspace.lease.is_running", lambda _: False):
        assert [each.files for each in raydlio.clean(small_disk).removed] == [1]
    assert not list(small_disk.iterdir())
