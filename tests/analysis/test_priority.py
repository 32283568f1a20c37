"""The warning for ranks that ran at a low priority, which `ray start` gives them by default."""

import os
import subprocess
import sys

import pytest

from raydlio.analysis.warnings import of_clients
from raydlio.metrics.operations import HostCpu
from raydlio.results.base import Diagnosis

OUTRANKED = HostCpu("b", 1, 2, 0.1, others_share=0.3, niceness=15, queued_share=0.2)
LACKED_CPU = Diagnosis("client_cpu", (), "", "")


@pytest.mark.parametrize(
    ("change", "diagnosis", "is_warned"),
    [
        ({}, None, True),
        ({"queued_share": 0.01}, LACKED_CPU, True),
        ({"queued_share": 0.01}, None, False),
        ({"others_share": 0.02}, LACKED_CPU, False),
        ({"niceness": 0}, LACKED_CPU, False),
    ],
)
def test_a_low_priority_is_named_only_if_it_cost_something(change, diagnosis, is_warned):
    found = list(
        of_clients([HostCpu("a", 1, 2, 0.1, 0.0), OUTRANKED._replace(**change)], diagnosis)
    )
    assert [warning.code for warning in found] == ["low_priority"] * is_warned
    assert all("at nice 15 on b," in warning.message for warning in found)


def test_the_wait_behind_another_program_is_measured():
    script = """if True:
        import os, subprocess, sys, time
        from raydlio.rank.kernel import NicenessMeter
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        spin = "import time; end = time.time() + 30; print(flush=True)\\nwhile time.time() < end: 0"
        with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as other:
            other.stdout.readline()
            os.nice(5)
            meter, until = NicenessMeter(), time.thread_time() + 0.05
            while time.thread_time() < until:
                pass
            print(meter.niceness, meter.queued_share())
            other.kill()
    """
    niceness, share = subprocess.check_output([sys.executable, "-c", script]).split()
    assert int(niceness) == min(19, os.nice(0) + 5) and float(share) > 0.3
