"""Equal steps, disjoint shards and no sample twice, for any dataset and any number of ranks."""

import pickle
import tracemalloc
from collections import Counter
from itertools import islice

import pyarrow as pa
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from raydlio.config.host_plan import HostPlan
from raydlio.dataset.names import Names
from raydlio.dataset.shards import ListedFiles, PatternFiles, Permutation
from raydlio.kinds.training.plan import plan_training, shuffle_seed
from tests.support.workloads import tiny

seeds = st.none() | st.integers(-(2**40), 2**40)


def pattern(files, each=1):
    return PatternFiles(Names("train", "img", files, 0, "npz"), files, each)


def samples_of(shard):
    pieces = list(shard)
    assert all(p.samples > 0 and p.first + p.samples <= p.file_samples for p in pieces)
    return [(p.key, index) for p in pieces for index in range(p.first, p.first + p.samples)]


def check_epoch(files, per_rank, ranks, seed):
    shard = files.deal(per_rank, seed)
    by_rank = [samples_of(shard(rank)) for rank in range(ranks)]
    assert {len(samples) for samples in by_rank} == {per_rank}
    assert len({sample for samples in by_rank for sample in samples}) == per_rank * ranks
    return by_rank


@given(st.integers(1, 300), st.integers(1, 20), st.integers(1, 16), st.integers(1, 12), seeds)
def test_ranks_get_equal_and_disjoint_shards(files, each, batch, ranks, seed):
    assume(files * each >= batch * ranks)
    workload = tiny(
        dataset={"num_files_train": files, "num_samples_per_file": each},
        reader={"batch_size": batch},
    )
    plan = plan_training(workload, [HostPlan("a", ranks)])
    assert plan.steps_per_epoch == files * each // (batch * ranks)
    check_epoch(pattern(files, each), plan.steps_per_epoch * batch, ranks, seed)
    assert plan.samples_left_out == files * each % (batch * ranks)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=60), st.integers(1, 9), seeds)
def test_files_of_any_lengths_are_shared_equally(counts, ranks, seed):
    assume(sum(counts) >= ranks)
    keys = [f"file {index}" for index in range(len(counts))]
    files = ListedFiles(pa.table({"key": keys, "samples": counts}))
    by_rank = check_epoch(files, sum(counts) // ranks, ranks, seed)
    assert all(index < counts[keys.index(key)] for own in by_rank for key, index in own)


@given(st.integers(1, 5000), seeds, st.data())
def test_a_permutation_is_one_whichever_part_is_asked_for(size, seed, data):
    whole = Permutation(size, seed).between(0, size).tolist()
    assert sorted(whole) == list(range(size))
    start = data.draw(st.integers(0, size))
    assert Permutation(size, seed).between(start, size).tolist() == whole[start:]


def test_a_shuffle_favours_no_file():
    firsts = Counter(int(Permutation(10, seed).between(0, 1)[0]) for seed in range(3000))
    assert len(firsts) == 10
    assert 230 < min(firsts.values()) <= max(firsts.values()) < 370


def test_a_shard_longer_than_one_block_of_the_shuffle_repeats_nothing():
    check_epoch(pattern(40_000, 3), 59_999, 2, seed=5)


def test_each_epoch_gives_a_rank_other_files():
    workload, files = tiny(), pattern(1000)
    first, second = (
        {piece.key for piece in files.deal(250, shuffle_seed(workload, epoch))(0)}
        for epoch in (1, 2)
    )
    assert 30 < len(first & second) < 100  # A quarter, by chance.


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [124, 125]),
        ({"train.seed_change_epoch": False}, [123, 123]),
        ({"reader.file_shuffle": "off"}, [None, None]),
        ({"reader.file_shuffle": "off", "reader.sample_shuffle": "seed"}, [124, 125]),
    ],
)
def test_the_shuffle_keys_do_what_they_say(keys, expected):
    assert [shuffle_seed(tiny().override(keys), epoch) for epoch in (1, 2)] == expected


def test_a_billion_files_for_100_000_ranks_take_little_memory():
    workload = tiny(dataset={"num_files_train": 10**9}, reader={"batch_size": 7})
    tracemalloc.start()
    try:
        plan = plan_training(workload, [HostPlan(f"h{i}", 8) for i in range(12_500)])
        shard = pattern(10**9).deal(plan.steps_per_epoch * 7, seed=1)
        shards = [shard(rank) for rank in range(plan.ranks)]
        keys = [piece.key for piece in islice(shards[-1], 10_000)]
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (plan.ranks, plan.steps_per_epoch) == (100_000, 1428)
    assert len(set(keys)) == 1428 * 7
    assert len(pickle.dumps(shards[-1])) < 500
    assert peak_bytes < 50e6
