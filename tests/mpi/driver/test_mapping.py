"""Hosts and CPUs of the ranks, on hosts of two sockets with two cores of two threads each."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydlio.errors import UsageError
from raydlio.mpi.driver.mapping import MappedHost, map_ranks
from raydlio.mpi.driver.policies import parse_policy

SOCKETS = [frozenset({0, 1, 4, 5}), frozenset({2, 3, 6, 7})]
TOPOLOGY = {
    "hwthread": [frozenset({cpu}) for cpu in range(8)],
    "core": [frozenset({core, core + 4}) for core in range(4)],
    "numa": SOCKETS,
    "socket": SOCKETS,
}


def placed(ranks, slots, *how, **settings):
    hosts = [
        MappedHost(name, count, TOPOLOGY) for name, count in zip("abcdef", slots, strict=False)
    ]
    mapped = map_ranks(ranks, hosts, parse_policy(*how, **settings))
    return " ".join(place.host + "".join(map(str, sorted(place.cpus or ()))) for place in mapped)


@pytest.mark.parametrize(
    ("ranks", "slots", "how", "expected"),
    [
        (4, (3, 2), (), "a a a b"),
        (None, (3, None), (), "a a a b"),
        (5, (None, None), (), "a a a b b"),
        (5, (4, 1, 2), ("node",), "a b c a c"),
        (5, (3, 2), ("node", "slot"), "a a a b b"),
        (4, (3, 2), ("slot", "node"), "a b a a"),
        (None, (9, 9), ("ppr:2:node",), "a a b b"),
        (5, (3, 2), (":OVERSUBSCRIBE",), "a a a b b"),
        (7, (3, 1), ("slot:oversubscribe",), "a a a a a b b"),
        (3, (4,), (None, None, "core"), "a04 a15 a26"),
        (3, (4,), (None, None, "hwthread"), "a0 a1 a2"),
        (3, (4,), (None, None, "NUMA"), "a0145 a2367 a0145"),
        (3, (4,), ("core", None, "socket"), "a0145 a0145 a2367"),
        (4, (4,), ("socket", None, "core"), "a04 a26 a15 a37"),
        (4, (4,), ("package", "core", "core"), "a04 a15 a26 a37"),
        (4, (4,), ("core", "socket"), "a04 a26 a15 a37"),
        (4, (4,), ("socket", "fill", "core"), "a04 a15 a26 a37"),
        (2, (4,), ("socket",), "a0145 a2367"),
        (2, (4,), ("socket", None, "none"), "a a"),
        (6, (4, 4), ("socket:span", None, "core"), "a04 a26 b04 b26 a15 b15"),
        (None, (1,), ("ppr:2:socket", None, "core"), "a04 a15 a26 a37"),
        (2, (4,), ("slot:PE=2",), "a0145 a2367"),
        (2, (4,), ("core:pe=2",), "a0145 a2367"),
        (2, (4,), ("slot:PE=3:HWTCPUS",), "a012 a345"),
        (3, (2, 2), ("node:PE=1",), "a04 b04 a15"),
    ],
)
def test_seats(ranks, slots, how, expected):
    assert placed(ranks, slots, *how) == expected


@pytest.mark.parametrize(
    ("ranks", "slots", "how", "message"),
    [
        (6, (3, 2), (), "5 slots for 6 ranks"),
        (3, (4,), ("slot:PE=2",), "a has too few CPUs for 3 ranks with PE=2"),
        (None, (999_999_999,), (), "999,999,999 ranks are too many"),
        (4097, (None,), (), "4,097 ranks on one host are too many"),
        (1, (1,), ("seq",), "cannot honour --map-by seq"),
        (1, (1,), ("ppr:0:node",), "cannot honour --map-by"),
        (1, (1,), ("core:nolocal",), "cannot honour --map-by"),
        (1, (1,), (None, "ppr"), "cannot honour --rank-by"),
        (1, (1,), (None, None, "user:0,1"), "cannot honour --bind-to"),
    ],
)
def test_refusals(ranks, slots, how, message):
    with pytest.raises(UsageError, match=message):
        placed(ranks, slots, *how)


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=6),
    st.sampled_from([None, "node", "socket", "core", "numa:span", "hwthread"]),
    st.sampled_from([None, "slot", "node", "fill", "span", "core", "socket:span"]),
    st.sampled_from([None, "none", "core", "socket"]),
    st.data(),
)
def test_every_rank_is_seated_within_the_slots(slots, map_by, rank_by, bind_to, data):
    ranks = data.draw(st.integers(1, sum(slots)))
    hosts = [place[0] for place in placed(ranks, slots, map_by, rank_by, bind_to).split()]
    assert len(hosts) == ranks
    assert all(hosts.count(name) <= count for name, count in zip("abcdef", slots, strict=False))
