"""A host's supervisor with real child processes, and without Ray."""

import os
import sys
from pathlib import Path

import pytest

from raydlio.mpi.host import tasks
from raydlio.mpi.host.child import MAX_LINE_BYTES
from raydlio.mpi.host.messages import Ended, Fault, HostJob, Order, ProgramCommand, World
from raydlio.rank.context import RankContext
from raydlio.rank.scratch import new_folder
from raydlio.units import KIB
from tests.support.mpi import compiled_ring


def started(words, folder="/", ranks=1, **settings):
    world = World(
        name=f"raydlio-{os.urandom(8).hex()}",
        hostnames=["here"],
        host_of_rank=[0] * ranks,
        program_of_rank=[0] * ranks,
    )
    variables = {**os.environ, "UCX_NET_DEVICES": "lo"}
    command = ProgramCommand(words=words, variables=variables, folder=str(folder))
    host = tasks.Host()
    host.start(HostJob(world=world, host=0, commands=[command], **settings))
    return host


def reports(words, folder="/", **settings):
    host, taken, deliveries, end = started(words, folder, **settings), [], [], False
    while not taken or not taken[-1].done:
        order = Order(wait_s=0.05, limit_bytes=64 * KIB, deliveries=deliveries, end=end)
        taken.append(host.exchange(order, len(taken)))
        deliveries = [event for event in taken[-1].events if hasattr(event, "data")]
        end |= any(getattr(event, "status", 0) for event in taken[-1].events)
    host.close()
    return taken


def pieces(taken, stream=1):
    return [entry[stream] for report in taken for entry in report.output if entry[stream]]


def events(taken, kind):
    return [event for report in taken for event in report.events if isinstance(event, kind)]


@pytest.mark.parametrize(
    ("command", "status", "complaint"),
    [
        (["true"], 0, b""),
        (["sh", "-c", "kill -SEGV $$"], 139, b""),
        (["no-such-program"], 127, b"no-such-program: not found\n"),
        (["/etc/passwd"], 126, b"/etc/passwd: Permission denied\n"),
    ],
)
def test_the_status_is_a_shells(command, status, complaint, tmp_path):
    taken = reports(command, tmp_path)
    assert [each.status for each in events(taken, Ended)] == [status]
    assert b"".join(pieces(taken, 2)) == complaint


@pytest.mark.parametrize("through_a_terminal", [False, True])
def test_any_bytes_pass_unchanged_and_no_endless_line_is_hoarded(through_a_terminal, tmp_path):
    data = bytes(range(256)) * 1000 + b"\xff" * (4 * MAX_LINE_BYTES)
    (tmp_path / "data").write_bytes(data)
    taken = pieces(reports(["cat", "data"], tmp_path, pmi=through_a_terminal))
    assert b"".join(taken) == data
    assert max(map(len, taken)) <= MAX_LINE_BYTES + 256 * KIB


def test_ranks_have_a_process_group_each_in_one_session_so_that_they_can_yield_to_each_other():
    code = "import os; print(os.getpid(), os.getpgrp(), os.getsid(0))"
    lines = b"".join(pieces(reports([sys.executable, "-c", code], ranks=3))).splitlines()
    pids, groups, sessions = zip(*(map(int, line.split()) for line in lines), strict=True)
    assert groups == pids
    assert len(set(groups)) == 3
    assert len(set(sessions) - {os.getsid(0)}) == 1


def test_half_a_line_waits_for_the_rest():
    taken = pieces(reports(["sh", "-c", "printf 'one\\ntw'; sleep 0.5; echo o"]))
    assert taken == [b"one\n", b"two\n"]


def test_a_prompt_is_shown_and_its_answer_is_read():
    host = started(["sh", "-c", "printf 'n? '; read n; echo $n"], whole_lines=False, input_rank=0)
    taken = []
    while not taken or not taken[-1].done:
        typed = b"7\n" if taken and pieces(taken[-1:]) == [b"n? "] else None
        taken.append(host.exchange(Order(wait_s=0.1, limit_bytes=KIB, input=typed), len(taken)))
    host.close()
    assert pieces(taken) == [b"n? ", b"7\n"]


def test_what_a_rank_printed_before_it_was_killed_is_not_lost_in_its_buffer():
    script = "import os; print('last words'); os.kill(os.getpid(), 9)"
    assert pieces(reports([sys.executable, "-I", "-c", script], pmi=True)) == [b"last words\n"]


def test_a_report_that_the_driver_missed_is_given_again():
    host, order = started(["echo", "once"]), Order(wait_s=30, limit_bytes=KIB)
    assert pieces([host.exchange(order, 0), host.exchange(order, 0)]) == [b"once\n"] * 2
    host.close()


def test_a_libpmix_that_does_not_load_is_named():
    (fault,) = events(reports(["true"], libpmix="/etc/passwd"), Fault)
    assert fault.cause.startswith("could not be started: /etc/passwd")


def test_mpichs_shared_memory_is_removed_after_a_crash(tmp_path):
    script = f"{compiled_ring('mpich', tmp_path)} hang & until grep -h mpich_shm /proc/$!/maps"
    script += "; do sleep 0.05; done; exit 3"
    named = b"".join(pieces(reports(["sh", "-c", script], ranks=2, pmi=True))).decode().split()
    segments = [Path(word) for word in named if word.startswith("/dev/shm/")]
    assert segments
    assert not any(path.exists() for path in segments)


def test_a_folder_that_the_host_lacks_gives_way_to_the_home_unless_it_was_asked_for(tmp_path):
    context, absent = RankContext(), str(tmp_path / "absent")
    tasks.survey(context, ())
    command = ProgramCommand(words=["pwd"], variables={}, folder="")
    tasks.prepare(context, tasks.Setup(commands=[command], folder=absent), {0})
    assert context.state[tasks.Host].commands[0].folder == os.environ["HOME"]
    command = ProgramCommand(words=["pwd"], variables={}, folder=absent)
    with pytest.raises(tasks.UsageError, match="which this host lacks"):
        tasks.prepare(context, tasks.Setup(commands=[command], folder="/"), {0})
    context.state[tasks.Host].close()


def test_only_the_folders_of_dead_jobs_are_swept(tmp_path):
    live, dead, other = Path(new_folder(str(tmp_path))), tmp_path / "raydlio-job-x", tmp_path / "x"
    for folder in (live, dead, other):
        folder.mkdir(exist_ok=True)
        os.utime(folder, (0, 0))
    assert {Path(new_folder(str(tmp_path))), live, other} == set(tmp_path.iterdir())
