"""`raydlio io` on real Ray nodes."""

import signal

from tests.support.command import eventually

BRIEF = ("--duration", "0.2", "--file-size", "8MiB", "--depth", "2")


def test_by_default_every_host_takes_part(cluster, raydlio_cli, tmp_path):
    gate = ("--require", "read=1KiB/s,write=9PiB/s")
    done = raydlio_cli("io", "--data-dir", "d", "--tests", "write,read", *BRIEF, *gate, "--json")
    assert (done.status, done.json["kind"], done.json["status"]) == (3, "io", "completed")
    assert {host["name"]: host["ranks"] for host in done.json["hosts"]} == {
        "h1": 1,
        "h2": 1,
        "h3": 1,
    }
    found = done.json["io"]
    assert [each["met"] for each in found["requirements"]] == [True, False]
    for test in found["tests"]:
        assert min(test["bytes_per_s"], test["operations_per_s"], test["latency"]["p99_s"]) > 0
        assert [point["count"] for point in test["by_hosts"]] == [1, 2, 3]
    assert not (tmp_path / "d").exists()


def test_ctrl_c_in_a_long_test_leaves_nothing(cluster, start, tmp_path):
    long = ("--duration", "1h", "--depth", "4", "--tests", "metadata", "--json")
    running = start("io", "--data-dir", "d", "--hosts", "h1,h2:1", *long)
    running.wait_for("] create")
    eventually(lambda: any((tmp_path / "d").glob("raydlio-io-*/small/*/*/*")))
    running.process.send_signal(signal.SIGINT)
    done = running.finish()
    assert (done.status, done.json["status"], done.json["io"]["tests"]) == (130, "interrupted", [])
    assert not (tmp_path / "d").exists()
