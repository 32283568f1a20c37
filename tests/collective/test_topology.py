import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydlio.collective.topology import Links, tree_links


def depths(links):
    found = {0: 0}
    queue = [0]
    for rank in queue:
        for child in links[rank].children:
            assert child not in found
            assert links[child].parent == rank
            found[child] = found[rank] + 1
            queue.append(child)
    return found


@given(st.lists(st.integers(0, 80), min_size=1, max_size=40).filter(any), st.integers(2, 9))
def test_one_shallow_narrow_tree_spans_all_ranks_and_leaves_each_host_once(counts, fan_out):
    links = tree_links(counts, fan_out)
    host = [index for index, count in enumerate(counts) for _ in range(count)]
    first_ranks = {host.index(index) for index in set(host)}
    found = depths(links)

    assert links[0].parent is None
    assert sorted(found) == list(range(len(links))) == list(range(sum(counts)))
    assert max(found.values()) <= sum(
        math.ceil(math.log(size, fan_out)) for size in (max(counts), len(first_ranks))
    )
    for rank, own in enumerate(links):
        assert len(own.children) <= fan_out * (2 if rank in first_ranks else 1)
    crossing = {rank for rank in found if rank and host[links[rank].parent] != host[rank]}
    assert crossing == first_ranks - {0}
    assert {links[rank].parent for rank in crossing} <= first_ranks


def test_uneven_hosts():
    assert tree_links([3, 2]) == [
        Links(None, (1, 2, 3)),
        Links(0, ()),
        Links(0, ()),
        Links(0, (4,)),
        Links(3, ()),
    ]


@pytest.mark.parametrize("counts", [[100_000], [8] * 12_500], ids=["one host", "many"])
def test_a_hundred_thousand_ranks_are_six_links_deep(counts):
    found = depths(tree_links(counts))
    assert (len(found), max(found.values())) == (100_000, 6)


@pytest.mark.parametrize(("counts", "fan_out", "word"), [([2], 1, "fan_out"), ([3, -1], 8, "-1")])
def test_impossible_shapes_are_refused(counts, fan_out, word):
    with pytest.raises(ValueError, match=word):
        tree_links(counts, fan_out)
