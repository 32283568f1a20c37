import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import raydlio
from raydlio import ConfigError, Workload
from raydlio.config.host_plan import HostPlan
from raydlio.kinds.checkpoint.choice import layout_of
from raydlio.kinds.checkpoint.plan import plan_checkpoint, plan_loading, plan_saves
from raydlio.units import GIB, MIB
from tests.support.checkpoints import small


def llama(size):
    return Workload.preset(f"llama3-{size}")


def split(**parallelism):
    return small({"model": {"parallelism": parallelism}})


def names(workload, ranks):
    return [[file.name for file in layout_of(workload, ranks).files(r)] for r in range(ranks)]


@pytest.mark.parametrize(
    ("size", "ranks", "files", "model_gib", "total_bytes", "subset"),
    [
        ("8b", None, 16, 14.957527, 112_425_623_552, False),
        ("70b", None, 128, 130.183716, 978_406_572_032, False),
        ("405b", None, 1544, 756.014893, 5_682_508_791_808, False),
        ("1t", None, 2072, 2203.661289, 16_564_174_094_592, False),
        ("70b", 8, 16, 16.272964, 122_300_821_504, True),
        ("405b", 8, 48, 27.666016, 105_811_532_800, True),
        ("1t", 8, 32, 40.419757, 154_322_342_880, True),
    ],
)
def test_the_presets_have_dlios_sizes(size, ranks, files, model_gib, total_bytes, subset):
    plan = raydlio.plan(llama(size), num_processes=ranks)
    assert (plan.files, plan.checkpoint_bytes, plan.subset) == (files, total_bytes, subset)
    assert plan.model_bytes / GIB == pytest.approx(model_gib, abs=1e-6)


@pytest.mark.parametrize(
    ("size", "ranks", "parameters", "sizes"),
    [
        ("8b", 8, 8_030_261_248, {12_045_637_632, 2_007_565_312}),
        ("70b", 64, 69_882_617_856, {13_103_482_368, 2_184_120_320}),
        ("405b", 512, 405_853_388_800, {9_513_171_840, 796_983_296, 525_336_576, 32_768}),
        ("1t", 1024, 1_183_035_102_480, {13_865_244_924, 2_297_744_064, 829_559_808, 51_744}),
    ],
)
def test_each_file_has_dlios_size(size, ranks, parameters, sizes):
    layout = layout_of(llama(size), ranks)
    assert layout.parameters == parameters
    assert {file.size_bytes for rank in range(ranks) for file in layout.files(rank)} == sizes


def test_the_size_is_that_of_a_published_run(fixtures):
    summary = json.loads((fixtures / "published/checkpoint_llama3_8b_summary.json").read_text())
    published_gib = summary["metric"]["checkpoint_size_GB"]
    assert raydlio.plan(llama("8b")).checkpoint_bytes / GIB == pytest.approx(published_gib)


def test_more_ranks_than_the_full_job_are_more_copies():
    plan = raydlio.plan(llama("405b"), num_processes=102_400)
    assert (plan.data, plan.subset, plan.files) == (400, False, 102_400 + 129 * 8)
    assert plan.model_bytes == raydlio.plan(llama("405b")).model_bytes


@given(
    tensor=st.integers(1, 3),
    pipeline=st.integers(1, 3),
    data=st.integers(1, 3),
    zero_stage=st.integers(0, 3),
    layers=st.integers(3, 7),
    kind=st.sampled_from(["transformer", "cnn"]),
    scale=st.sampled_from([1, 0.001]),
    ranks=st.integers(1, 27),
)
def test_the_totals_are_those_of_every_ranks_own_files(layers, kind, scale, ranks, **parallelism):
    if parallelism["zero_stage"] == 3:
        parallelism["pipeline"] = 1
    ranks = min(ranks, parallelism["tensor"] * parallelism["pipeline"] * parallelism["data"])
    model = {"num_layers": layers, "type": kind, "parallelism": parallelism}
    workload = small({"model": model, "checkpoint.scale": scale})
    by_rank = [layout_of(workload, ranks).files(rank) for rank in range(ranks)]
    plan = plan_checkpoint(workload, [HostPlan("a", ranks)])
    sizes = [sum(file.size_bytes for file in files) for files in by_rank]
    assert (plan.checkpoint_bytes, plan.largest_rank_bytes) == (sum(sizes), max(sizes))
    assert plan.files == len({file.name for files in by_rank for file in files})


def test_zero_stage_0_saves_one_copy():
    assert names(split(tensor=2, zero_stage=0), 4) == [
        [f"zero_pp_rank_0_mp_rank_{m}_{part}_states.pt" for part in ("model", "optim")]
        for m in (0, 1)
    ] + [[], []]


@pytest.mark.parametrize("zero_stage", [1, 2])
def test_zero_stages_1_and_2_save_one_model_and_every_optimizer(zero_stage):
    assert names(split(zero_stage=zero_stage), 2) == [
        ["model_0_model_states.pt", "zero_pp_rank_0_mp_rank_0_optim_states.pt"],
        ["zero_pp_rank_1_mp_rank_0_optim_states.pt"],
    ]


def test_the_first_stages_get_the_spare_layers():
    workload = split(pipeline=2, zero_stage=1).override({"model.num_layers": 3})
    assert [files[:-1] for files in names(workload, 2)] == [
        [f"layer_{i}-model_0_model_states.pt" for i in (0, 1, 2)],
        [f"layer_{i}-model_1_model_states.pt" for i in (3, 4, 5)],
    ]


def test_a_plain_model_is_one_file_of_the_first_rank():
    layout = layout_of(Workload.preset("unet3d", "h100"), 3)
    assert [layout.files(rank) for rank in range(3)] == [
        [("model_states-0.pt", 499_153_191, None)],
        [],
        [],
    ]


def test_explicit_sizes_replace_the_shape():
    lists = {"layer_parameters": [100, 51], "optimization_groups": [7, 3]}
    workload = split(tensor=2, zero_stage=1).override({"model": lists})
    assert [file.size_bytes for file in layout_of(workload, 2).files(1)] == [2 * (50 + 25), 30]


def test_scale_shrinks_every_file_and_drops_none():
    full = raydlio.plan(llama("405b"))
    scaled = raydlio.plan(llama("405b").override({"checkpoint.scale": 1e-6}))
    assert (scaled.files, scaled.scale) == (full.files, 1e-6)
    assert scaled.checkpoint_bytes == pytest.approx(full.checkpoint_bytes * 1e-6, rel=1e-3)


@pytest.mark.parametrize(
    ("workload", "ranks", "message"),
    [
        (split(pipeline=2), 2, "ZeRO stage 3 cannot go with 2 pipeline stages"),
        (split(pipeline=3, zero_stage=1), 3, "2 layers cannot fill 3 stages"),
        (split(tensor=2), 3, "3 ranks cannot hold whole copies"),
        (llama("70b"), 65, "65 ranks cannot hold whole copies"),
        (small({"checkpoint.mode": "subset"}), 2, "needs the size of the full job"),
        (llama("8b").override({"checkpoint.mode": "subset"}), 16, "no subset of a job of 8"),
        (small({"model.num_layers": -1}), 2, "checkpoint is empty"),
    ],
)
def test_an_impossible_layout_is_refused(workload, ranks, message):
    with pytest.raises(ConfigError, match=message):
        raydlio.plan(workload, num_processes=ranks)


@pytest.mark.parametrize(("hosts", "shift"), [((4, 4), 4), ((3, 2, 2), 3), ((8,), 0)])
def test_the_rank_shift_is_one_host(hosts, shift):
    workload = small({"checkpoint.recovery_rank_shift": True})
    assert plan_checkpoint(workload, [HostPlan("h", n) for n in hosts]).rank_shift == shift


def test_training_saves_by_epochs_unless_steps_are_given():
    by_epoch = small({"checkpoint": {"checkpoint_after_epoch": 3, "epochs_between_checkpoints": 2}})
    after = [plan_saves(by_epoch, epoch, 10)[1] for epoch in range(1, 7)]
    assert after == [None, None, 11, None, 11, None]
    steps, last = plan_saves(by_epoch.override({"checkpoint.steps_between_checkpoints": 5}), 3, 10)
    assert (list(steps), last) == ([5, 10], None)


def test_load_requests_are_aligned_and_within_the_budget():
    assert plan_loading(small({"reader.transfer_size": 10_000}), objects=False) == (4, 8192)
    assert plan_loading(small({"reader.read_threads": 128}), objects=True) == (128, 8 * MIB)


def test_scale_is_short_for_its_workload_key():
    job = {"model": "llama3-8b", "checkpoint_folder": "/c"}
    plan = raydlio.plan(**job, scale=0.01)
    assert plan.scale == 0.01
    assert plan == raydlio.plan(**job, params={"checkpoint.scale": 0.01})
