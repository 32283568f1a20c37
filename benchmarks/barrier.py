"""The socket-tree barrier against one central actor, on the same real ranks, in turns."""

import asyncio
import statistics
import time
from collections.abc import Sequence

import ray

from benchmarks.common.figure import Figure, medians
from raydlio.launch.options import Launch
from raydlio.runner.session import session


@ray.remote(num_cpus=0)
class Central:
    def __init__(self, ranks):
        self.barrier = asyncio.Barrier(ranks)

    async def wait(self):
        await self.barrier.wait()


def time_barriers(context, central, steps):
    barrier = (lambda: ray.get(central.wait.remote())) if central else context.barrier
    durations_s = []
    for step in range(steps + 20):
        began = time.perf_counter()
        barrier()
        if step >= 20:
            durations_s.append(time.perf_counter() - began)
    return durations_s


def measure(*, ranks: Sequence[int] = (2, 8), rounds: int = 3):
    with session(Launch(progress=False)) as current:
        for count in ranks:
            with current.start_ranks(count) as group:
                central = Central.remote(count)

                def median_us(*how):
                    by_rank = group.all(time_barriers, *how)
                    return 1e6 * statistics.median(each for own in by_rank for each in own)

                pairs = [(median_us(None, 5000), median_us(central, 200)) for _ in range(rounds)]
                ray.kill(central)
            tree_us, actor_us = medians(pairs)
            ratios = [actor / tree for tree, actor in pairs]
            yield Figure(f"A barrier of {count} ranks, median", tree_us, "µs")
            yield Figure(
                f"Its speed-up over a central actor, {count} ranks",
                actor_us / tree_us,
                "times",
                spread=(min(ratios), max(ratios)),
            )
