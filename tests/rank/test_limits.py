import pytest

from raydlio.rank import limits
from raydlio.rank.context import RankContext
from raydlio.rank.limits import Limits, cgroup_limits
from raydlio.rank.process import host_facts, spin_s
from raydlio.units import GIB

V2 = "1 0 0:1 {root} {at}/v2 rw shared:9 - cgroup2 cgroup2 rw\n"
V1 = (
    "1 0 0:1 {root} {at}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "2 0 0:2 {root} {at}/memory rw - cgroup cgroup rw,memory\n"
)
V1_GROUPS = "4:memory:/pod/box\n2:cpu,cpuacct:/pod/box\n"


@pytest.mark.parametrize(
    ("groups", "mounts", "root", "files", "expected"),
    [
        ("0::/", V2, "/", {"v2/cpu.max": "max 100000", "v2/memory.max": "max"}, Limits()),
        (
            "0::/pod/box",
            V2,
            "/",
            {"v2/pod/box/cpu.max": "250 100", "v2/pod/box/memory.max": 9, "v2/pod/memory.max": 7},
            Limits(2.5, 7),
        ),
        (
            V1_GROUPS,
            V1,
            "/pod/box",
            {
                "cpu/cpu.cfs_quota_us": 50,
                "cpu/cpu.cfs_period_us": 100,
                "memory/memory.limit_in_bytes": GIB,
            },
            Limits(0.5, GIB),
        ),
        (
            V1_GROUPS,
            V1,
            "/",
            {
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100,
                "memory/memory.limit_in_bytes": 2**63 - 4096,
            },
            Limits(),
        ),
    ],
)
def test_the_tightest_cgroup_counts(tmp_path, groups, mounts, root, files, expected):
    tables = {"cgroup": groups, "mountinfo": mounts.format(root=root, at=tmp_path)}
    for name, content in (files | tables).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    assert cgroup_limits(tmp_path) == expected


def test_a_container_is_not_taken_for_its_machine(monkeypatch):
    monkeypatch.setattr(limits, "cgroup_limits", lambda: Limits(1.5, GIB))
    context = RankContext(ranks=2, local_ranks=2)
    facts = host_facts(context)
    assert (facts.cpus, facts.cpu_limit) == (1, 1.5)
    assert facts.memory_bytes == facts.memory_limit_bytes == GIB < facts.machine_memory_bytes
    assert facts.mlperf_memory_bytes == facts.machine_memory_bytes
    assert spin_s(context) == 0
