"""Which nodes a run takes when some are not free, and whose failed launch it is told of."""

from datetime import datetime, timedelta

import pytest

from raydlio.launch.cluster.autoscaler import Status
from raydlio.launch.cluster.choice import HostRequest
from raydlio.launch.cluster.inventory import Node
from raydlio.launch.options import Launch

NODES = [
    Node(id=name, name=name, hostname="vm", ip="10.0.0.1", port=1, cpus=cpus, labels={"pool": pool})
    for name, cpus, pool in [("head", 0, "z"), ("a", 1, "x"), ("b", 1, "x"), ("c", 1, "y")]
]


@pytest.mark.parametrize(
    ("ranks", "options", "taken", "expected"),
    [
        (6, {}, "", "abc"),
        (2, {}, "", "ab"),
        (6, {}, "b", "ac"),
        (6, {}, "abc", ""),
        (6, {"num_client_hosts": 2}, "a", "bc"),
        (6, {"num_client_hosts": 3}, "a", ""),
        (3, {"accelerators_per_host": 2}, "ab", ""),
        (2, {"node_selector": "pool=x"}, "a", "b"),
        (2, {"hosts": "c,a"}, "b", "ca"),
        (2, {"hosts": "a,b"}, "b", ""),
        (1, {"hosts": "a,b"}, "b", "a"),
        (2, {"hosts": "pool=x"}, "a", "b"),
        (2, {"hosts": "pool=x:1"}, "a", ""),
        (2, {"hosts": "pool=x", "num_client_hosts": 2}, "a", ""),
        (3, {"hosts": "c,pool=x"}, "c", ""),
    ],
)
def test_a_run_takes_free_nodes_or_none(ranks, options, taken, expected):
    request = HostRequest(Launch(**options), ranks)
    chosen = request.choose(request.candidates(NODES, None), set(taken))
    assert "".join(node.name for _, node in chosen) == expected


def test_nodes_are_taken_by_their_turn_and_keep_their_order():
    request = HostRequest(Launch(num_client_hosts=2), 4)
    chosen = request.choose(request.candidates(NODES, None), turn=lambda n: "cba".index(n.id))
    assert [node.name for _, node in chosen] == ["b", "c"]


def status(node_type, age_s):
    at = datetime.now() - timedelta(seconds=age_s)
    return Status(
        "Pending:\n (no pending nodes)\nRecent failures:\n cpu: NodeTerminated (instance_id: w1)\n"
        f" {node_type}: LaunchFailed (latest_attempt: {at:%H:%M:%S}) - out of quota.\n\n"
        "Node: w2 (cpu)\n Id: c9da\n Usage:\n\nNode: w3 (gpu)\n Id: 2639\n Usage:\n"
    )


@pytest.mark.parametrize(
    ("node_type", "age_s", "has_rivals", "is_ours"),
    [
        ("new", 5, False, True),
        ("new", 90, False, False),
        ("new", 5, True, False),
        ("cpu", 5, True, True),
        ("cpu", 90, True, False),
        ("gpu", 5, False, False),
    ],
)
def test_a_failed_launch_counts_only_if_it_was_for_this_call(node_type, age_s, has_rivals, is_ours):
    told = f"The autoscaler could not launch a node of type {node_type}: out of quota."
    assert status(node_type, age_s).failure(60, ["c9da"], has_rivals) == told * is_ours


def test_a_cluster_without_an_autoscaler_is_told_by_its_made_up_node_types():
    assert Status(f"Node: {'4e' * 28} (node_{'4e' * 28})\n Usage:\n").has_no_autoscaler
    assert not status("cpu", 0).has_no_autoscaler
    assert not Status("").has_no_autoscaler
