"""The CPU time that a cluster of raydlio's own takes while it has nothing to do."""

import time
from collections import Counter

from benchmarks.common.figure import Figure
from benchmarks.common.usage import cpu_s, processes
from tests.support.cluster import ray_cluster

TARGET_PERCENT = 1.0
SETTLE_S = 15


def measure(*, seconds: float = 60):
    percents = Counter()
    with ray_cluster(["here"]):
        time.sleep(SETTLE_S)
        before = {process: cpu_s(process) for process in processes("")}
        time.sleep(seconds)
        for process, began_s in before.items():
            percents[process.name()] += 100 * (cpu_s(process) - began_s) / seconds
    what, unit = "An idle cluster that raydlio started", "% of a core"
    yield Figure(what, percents.total(), unit, at_most=TARGET_PERCENT)
    for name, percent in percents.most_common():
        yield Figure(f"Of that, `{name}`", percent, unit)
