from raydlio.launch.cluster.capacity import most_ranks
from raydlio.launch.options import Launch
from raydlio.runner.session import session


def test_nodes_of_one_machine_share_its_memory(cluster):
    with session(launch := Launch(progress=False)) as current:
        current.connect()
        assert most_ranks(launch, 100, 1000, {"h2": 10_000}) == (7, "memory")
        assert most_ranks(launch, 5, 1000, {"h2": 10_000}) == (5, "")
        assert most_ranks(Launch(hosts="h1:2,h3:1"), 100, 1000, {}) == (3, "slots")
