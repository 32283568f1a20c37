import pytest

import raydlio
from raydlio.launch.options import Launch
from raydlio.launch.selector import describe, matches, parse_selector
from tests.support.ranks import Notes
from tests.support.workloads import tiny

WORKLOAD = tiny(dataset={"num_files_train": 400})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"num_accelerators": 20, "accelerators_per_host": 8}, [8, 8, 4]),
        ({"num_accelerators": 20, "num_client_hosts": 3}, [7, 7, 6]),
        ({"num_accelerators": 2, "num_client_hosts": 3}, [1, 1]),
        ({"num_client_hosts": 3, "accelerators_per_host": 2}, [2, 2, 2]),
        ({"num_accelerators": 3, "num_client_hosts": 3, "accelerators_per_host": 2}, [2, 1]),
        ({"hosts": "a,b:1,c", "accelerators_per_host": 4}, [4, 1, 4]),
        ({"hosts": "pool=x", "num_accelerators": 5, "accelerators_per_host": 2}, [2, 2, 1]),
        ({"hosts": "pool=x", "num_client_hosts": 3, "accelerators_per_host": 2}, [2, 2, 2]),
        ({"hosts": "pool=x:4", "num_client_hosts": 2}, [4, 4]),
        ({"hosts": "a:3,b:1,c:2", "num_client_hosts": 2}, [3, 1]),
    ],
)
def test_ranks_are_spread_or_fill_each_host(options, expected):
    assert [host.ranks for host in raydlio.plan(WORKLOAD, **options).hosts] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_client_hosts": 2, "accelerators_per_host": 2}, "5 ranks do not fit on 2 hosts of 2"),
        ({"accelerators_per_host": 0}, "--accelerators-per-host must be at least 1"),
        ({"num_client_hosts": 1.5}, "--num-client-hosts must be a whole number"),
        ({"retries": -1}, "--retries must be at least 0"),
        ({"startup_timeout": "soon"}, "--startup-timeout must be a number of seconds"),
        ({"node_selector": "pool"}, "'pool', which is no label"),
        ({"node_selector": ""}, "no label"),
        ({"node_selector": "a=b c"}, "no label"),
        ({"node_selector": ["a=b", "a=c"]}, "names a twice"),
    ],
)
def test_a_bad_request_is_refused_before_ray_starts(options, message):
    with pytest.raises(raydlio.UsageError, match=message):
        raydlio.run(WORKLOAD, data_dir="d", num_accelerators=5, **options)


@pytest.mark.parametrize(
    "given",
    [
        "pool=a, ray.io/market-type != spot",
        ["pool=a", "ray.io/market-type!=spot"],
        {"pool": "a", "ray.io/market-type": "!spot"},
    ],
)
def test_a_selector_has_one_meaning_however_it_is_written(given):
    selector = parse_selector(Launch(node_selector=given).node_selector)
    assert describe(selector) == "pool=a,ray.io/market-type!=spot"
    assert matches(selector, {"pool": "a"})
    assert not matches(selector, {"pool": "a", "ray.io/market-type": "spot"})
    assert not matches(selector, {"pool": "b"})
    assert not matches(selector, {})


def test_a_selector_keeps_ranks_on_its_nodes_and_a_fixed_cluster_refuses_more(cluster, tmp_path):
    options = {"data_dir": "null://", "node_selector": "rack=b", "progress": False}
    result = raydlio.run(tiny(), num_accelerators=2, **options)
    assert [host.name for host in result.plan.hosts] == ["h2", "h3"]
    with pytest.raises(raydlio.UsageError, match=r"3 hosts with rack=b wanted.* has 2") as no:
        raydlio.run(tiny(), num_accelerators=3, accelerators_per_host=1, **options)
    assert "rack is: a, b" in no.value.hint
    assert len(list((tmp_path / "results").iterdir())) == 1


def test_an_option_of_none_has_its_default():
    launch = Launch(retries=None, stall_timeout=None, startup_timeout=None)
    assert (launch.retries, launch.stall_timeout, launch.startup_timeout) == (0, 60, 120)


def test_a_label_whose_nodes_are_not_all_used_says_so(cluster):
    observer = Notes()
    result = raydlio.run(tiny(), data_dir="null://", hosts="rack=b:1", progress=observer)
    assert [host.name for host in result.plan.hosts] == ["h2"]
    assert any("stands for 2 nodes, and only 1 of them" in note for note in observer.notes)
