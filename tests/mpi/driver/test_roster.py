"""The driver's view of a job: fences across hosts, and who is missing from them."""

import io

from raydlio.mpi.driver.relay import Relay
from raydlio.mpi.driver.request import OPEN_MPI_TAG, Streams
from raydlio.mpi.driver.roster import Roster
from raydlio.mpi.host.messages import Ended, Fault, Fence, HostReport, Joined, World


def joined(protocol):
    world = World(name="j", hostnames="abc", host_of_rank=[0, 0, 1, 1, 2], program_of_rank=[0] * 5)
    roster = Roster(world, "abc", has_mpi=True)
    roster.hear(0, HostReport(events=[Joined(rank, protocol) for rank in range(5)]))
    return roster


def test_a_fence_of_some_ranks_involves_only_their_hosts():
    roster = joined("pmix")
    roster.hear(2, HostReport(events=[Fence("pmix", (1, 4), b"c")]))
    assert roster.absence().message == "1 rank was waiting in a fence for rank 1 on a"
    roster.hear(0, HostReport(events=[Fence("pmix", (1, 4), b"a")]))
    whole = [Fence("pmix", (1, 4), b"ac")]
    assert [roster.keys.take(host) for host in range(3)] == [whole, [], whole]
    assert roster.absence() is None


def test_the_ranks_missing_from_a_barrier_are_named():
    roster = joined("pmi")
    roster.hear(0, HostReport(events=[Fence("pmi", None, b"")], at_barrier=[0, 1]))
    roster.hear(1, HostReport(at_barrier=[2]))
    assert (
        roster.absence().message == "3 ranks were waiting in a fence for rank 3 on b, rank 4 on c"
    )
    assert roster.states()[2:4] == ["waits in a fence", "has joined the job"]


def test_a_killed_rank_is_the_cause_of_its_peers_abort_whatever_the_clocks_say():
    roster = joined("pmi")
    roster.hear(0, HostReport(events=[Fault(0, 15, "called MPI_Abort with code 15", at=1.0)]))
    roster.hear(2, HostReport(events=[Ended(4, 137, at=2.0)]))
    assert (roster.first_fault().rank, roster.first_fault().status) == (4, 137)


def test_every_line_is_tagged_even_an_empty_one():
    out, err = io.BytesIO(), io.StringIO()
    Relay(Streams(stdout=out, stderr=err, tag=OPEN_MPI_TAG), 4).write(3, b"a\r\n\n\xff", b"oh\n")
    assert out.getvalue() == b"[1,3]<stdout>:a\r\n[1,3]<stdout>:\n[1,3]<stdout>:\xff\n"
    assert err.getvalue() == "[1,3]<stderr>:oh\n"
