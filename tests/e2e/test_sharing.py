"""Several drivers on one cluster, whose nodes h1, h2 and h3 all have one address."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import raydlio
from raydlio.launch.cluster.placement import live_nodes
from raydlio.launch.options import Launch
from raydlio.runner.session import session
from tests.support.command import RAYDLIO, eventually
from tests.support.ranks import Notes
from tests.support.workloads import save, tiny

BRIEF = tiny(train={"epochs": 1})

# Says "ready", and for each line of its input places ranks, and says where and from when to when.
RIVAL = """
import json, sys, time
from raydlio import Observer
from raydlio.launch.cluster.keeping import keeping_hosts, placing
from raydlio.launch.options import Launch
from raydlio.runner.session import session

with session(Launch(progress=False)) as current, placing(is_work=True):
    current.connect()
    from raydlio.launch.cluster.placement import placed

    def obey(line):
        at, options = json.loads(line)
        time.sleep(max(0, at - time.time()))
        with placed(Launch(**options), 2 if "num_client_hosts" in options else 1, Observer()) as p:
            began = time.time()
            time.sleep(0.2)
            print(json.dumps([[node.name for node in p.nodes], began, time.time()]), flush=True)

    print("[]", flush=True)
    for line in sys.stdin:
        if line == "study\\n":
            with keeping_hosts():
                for line in iter(sys.stdin.readline, "end\\n"):
                    obey(line)
        else:
            obey(line)
"""


class Rival:
    def __init__(self):
        self.process = subprocess.Popen(
            [sys.executable, "-c", RIVAL], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def tell(self, line):
        print(line, file=self.process.stdin, flush=True)

    def ask(self, at=0, **options):
        self.tell(json.dumps([at, {"queue_timeout": 60, **options}]))

    def answer(self):
        return json.loads(self.process.stdout.readline())


@pytest.fixture
def rivals(cluster):
    both = [Rival(), Rival()]
    try:
        assert [each.answer() for each in both] == [[], []]
        yield both
    finally:
        for each in both:
            each.process.kill()
            each.process.communicate()


@pytest.fixture
def holder(cluster, start, tmp_path):
    """Starts another driver, whose program runs on these hosts until the test ends."""

    def hold(hosts, *words):
        script = "echo holding >&2; exec sleep 300"
        running = start("exec", "--hosts", hosts, *words, "--", "sh", "-c", script)
        running.wait_for("holding")
        return running

    return hold


def run(workload=BRIEF, **options):
    return raydlio.run(workload, **{"data_dir": "null://", "progress": False, **options})


def hosts_of(result):
    return [host.name for host in result.hosts]


def shared(result):
    return [each.message for each in result.warnings if each.code == "shared_hosts"]


def test_drivers_that_ask_in_the_same_instant_never_overlap(rivals):
    for _ in range(4):
        at = datetime.now().timestamp() + 0.1
        for each in rivals:
            each.ask(at, num_client_hosts=2)  # Two and two of three.
        first, second = sorted((each.answer() for each in rivals), key=lambda each: each[1])
        assert len(first[0]) == len(second[0]) == 2
        assert first[2] < second[1]


@pytest.mark.slow
def test_studies_that_each_keep_what_the_other_needs_both_finish_in_turn(rivals):
    for each, host in zip(rivals, ("h1", "h2"), strict=True):
        each.tell("study")
        each.ask(hosts=host)
        each.answer()
    for each, host in zip(rivals, ("h2", "h1"), strict=True):
        each.ask(hosts=host)
        each.tell("end")
    one, other = (each.answer() for each in rivals)
    assert (one[0], other[0]) == (["h2"], ["h1"])
    assert one[2] < other[1] or other[2] < one[1]


def test_a_run_goes_round_taken_hosts_waits_for_named_ones_or_shares_and_says_so(holder):
    other = holder("h1:1")
    who = f"process {other.process.pid} on "
    with session(Launch(progress=False)) as current:
        current.connect()
        counted = run(num_accelerators=2, num_client_hosts=2)
        assert (hosts_of(counted), shared(counted)) == (["h2", "h3"], [])

        seen = Notes()
        assert hosts_of(run(num_accelerators=3, progress=seen)) == ["h2", "h3"]
        assert any(f"2 of 3 hosts, since a run of {who}" in note for note in seen.notes)

        assert raydlio.doctor(hosts="h1", progress=False).hosts[0].name == "h1"

        beside = run(hosts="h1:1,h2:1", share_hosts=True)
        (message,) = shared(beside)
        assert who in message
        assert "on h1." in message
        assert shared(raydlio.load_result(beside.results_path)) == [message]

        with pytest.raises(raydlio.RaydlioError, match=f"a run of {who}.* still holds h1") as no:
            run(hosts="h1:1", queue_timeout=0.5)
        assert "--share-hosts" in no.value.hint


@pytest.mark.slow
def test_a_wait_outlasts_the_startup_timeout_and_ends_when_the_holder_is_killed(holder, start):
    other = holder("h2:1")
    waiting = start("exec", "--hosts=h1:1,h2:1", "--startup-timeout=4", "--", "true")
    waiting.wait_for(f"s for hosts that process {other.process.pid} on ")  # Said after 6 s.
    assert "with --share-hosts it would start now" in waiting.stderr
    other.process.kill()
    assert waiting.finish().status == 0, waiting.stderr


@pytest.mark.slow
def test_a_driver_that_shares_keeps_nobody_out_and_is_named_in_the_summary(
    holder, raydlio_cli, tmp_path
):
    other = holder("h3:1", "--share-hosts")
    save(BRIEF, tmp_path / "w.yaml")
    done = raydlio_cli("run", "--config=w.yaml", "-dd=null://", "--hosts=h3:1")
    assert done.status == 0, done.stderr
    assert "warning [shared_hosts]" in done.stdout
    assert f"process {other.process.pid}" in " ".join(done.stdout.split())


def test_a_study_keeps_its_hosts_between_its_runs(rivals):
    class Tempting(raydlio.Observer):
        def note(self, text):
            if text.startswith("trial 2: reader.read_threads=2") and ": " not in text[9:]:
                rivals[0].ask(hosts="h1")  # No run is going on now.
                threading.Event().wait(1)

    swept = {"reader.read_threads": [1, 2]}
    done = raydlio.sweep(BRIEF, swept, data_dir="null://", hosts="h1:1", progress=Tempting())
    last = raydlio.load_result(done.trials[-1].results_path)
    assert rivals[0].answer()[1] > datetime.fromisoformat(last.timed_from).timestamp()


def test_threads_share_hosts_and_only_other_ray_work_gets_a_warning(cluster):
    with session(Launch(progress=False)) as current, ThreadPoolExecutor(2) as pool:
        current.connect()
        both = threading.Barrier(2, timeout=60)

        class Meeting(raydlio.Observer):
            has_met = False

            def progress(self, progress):
                if progress.label.startswith("epoch") and not self.has_met:
                    self.has_met = both.wait() is not None

        runs = [pool.submit(run, hosts="h1:1", progress=Meeting()) for _ in range(2)]
        assert [shared(each.result()) for each in runs] == [[], []]

        on = {n.name: NodeAffinitySchedulingStrategy(n.id, soft=False) for n in live_nodes()}
        idler = ray.remote(type("Idler", (), {}))
        actors = [
            idler.options(num_cpus=1, scheduling_strategy=on[h]).remote() for h in ("h1", "h2")
        ]
        try:
            ray.get([each.__ray_ready__.remote() for each in actors])
            eventually(lambda: ray.available_resources()["CPU"] == 2)
            (message,) = shared(run(hosts="h1:1"))
            assert "h1 (1 CPU)" in message
            elsewhere = run(num_accelerators=1)
            assert (hosts_of(elsewhere), shared(elsewhere)) == (["h3"], [])
            with pytest.raises(raydlio.RaydlioError, match="no free CPU on 1 host: h2"):
                run(hosts="h2:1", startup_timeout=0.5)
        finally:
            for each in actors:
                ray.kill(each)
            eventually(lambda: ray.available_resources().get("CPU") == 4)


@pytest.mark.slow
def test_a_loaders_own_tasks_may_fill_its_hosts_and_are_no_other_work(cluster):
    def batches(rank, world_size, epoch):
        import time

        import ray

        nap = ray.remote(num_cpus=1)(lambda: time.sleep(0.5))
        for _ in range(4):
            yield ray.get([nap.remote() for _ in range(4)])

    result = raydlio.run(
        loader=batches, steps=4, step_time=0.01, num_accelerators=3, probe=False, progress=False
    )
    assert (hosts_of(result), shared(result)) == (["h1", "h2", "h3"], [])


@pytest.mark.slow
def test_a_raydlio_under_exec_uses_its_parents_hosts(cluster, raydlio_cli):
    inner = [*RAYDLIO, "exec", "--hosts=h1:1", "--queue-timeout=5", "--", "echo", "inner"]
    access = ("-x", "RAY_ADDRESS", "-x", "RAY_AUTH_TOKEN")
    done = raydlio_cli("exec", "--hosts=h1:1", *access, "--", *inner)
    assert (done.status, done.stdout) == (0, "inner\n"), done.stderr
