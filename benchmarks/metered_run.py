"""What real training runs cost the driver, on one host and on several.

`driver_calls` runs this file as a script inside a checkout, which may be an earlier one. So it uses
only what every release since 0.2.0 has. It writes the costs of both runs to a file, CPU in seconds.
"""

import contextlib
import json
import statistics
import sys
import threading
import time
from pathlib import Path
from unittest import mock

_STEP_S, _BATCH, _FILES_A_RANK = 0.2, 4, 2
_SETTLING_S = 3.0
_ROUNDS, _STAGES_A_ROUND = 9, 20


class _Meter:
    """Stands in for `RankGroup.all` during one run."""

    def __init__(self, plain_all, calls, seconds):
        self._plain_all, self._calls, self._seconds = plain_all, calls, seconds
        self.costs = {}

    def all(self, group, *arguments, **settings):
        if self.costs or not settings.get("in_step"):
            return self._plain_all(group, *arguments, **settings)
        (watcher := threading.Thread(target=self._watch_heartbeats)).start()
        values = self._plain_all(group, *arguments, **settings)
        if watcher.is_alive():
            sys.exit("The epoch ended before its heartbeats had been measured.")
        rounds = []
        for _ in range(_ROUNDS):
            with self._counted("stage", _STAGES_A_ROUND):
                for _ in range(_STAGES_A_ROUND):
                    self._plain_all(group, bool)
            rounds.append(dict(self.costs))
        self.costs = {key: statistics.median(each[key] for each in rounds) for key in self.costs}
        return values

    def _watch_heartbeats(self):
        """They come once a second. The whole driver is counted, its journal and gauges too."""
        time.sleep(_SETTLING_S)
        with self._counted("beat", self._seconds):
            time.sleep(self._seconds)

    @contextlib.contextmanager
    def _counted(self, name, times):
        cpu_s, calls = time.process_time(), self._calls[0]
        yield
        self.costs[f"{name}_cpu"] = (time.process_time() - cpu_s) / times
        self.costs[f"{name}_calls"] = (self._calls[0] - calls) / times


def _main(folder, hosts, per_host, seconds):
    import raydlio

    try:
        from benchmarks.common.light_cluster import light_cluster
    except ModuleNotFoundError:
        from benchmarks.light_cluster import light_cluster

    if not Path(raydlio.__file__).is_relative_to(Path.cwd()):
        sys.exit(f"{Path.cwd()} was to be measured, but raydlio is {raydlio.__file__}")

    def run(count, seconds):
        ranks, steps = count * per_host, round((seconds + _SETTLING_S + 1) / _STEP_S)
        workload = raydlio.Workload.preset("resnet50", "h100").override(
            {
                "dataset.num_files_train": ranks * _FILES_A_RANK,
                "dataset.num_samples_per_file": steps * _BATCH // _FILES_A_RANK,
                "dataset.record_length_bytes": 256,
                "reader.batch_size": _BATCH,
                "reader.read_threads": 2,
                "train.computation_time": _STEP_S,
                "train.epochs": 1,
            }
        )
        common = {"data_dir": f"{folder}/{count}-{steps}", "progress": False, **options}
        raydlio.datagen(workload, num_processes=1, hosts="h1", **common)
        meter = _Meter(RankGroup.all, calls, seconds)
        with mock.patch.object(RankGroup, "all", lambda *a, **k: meter.all(*a, **k)):
            names = ",".join(f"h{number + 1}" for number in range(count))
            raydlio.run(workload, results_dir=folder, num_accelerators=ranks, hosts=names, **common)
        return meter.costs

    with light_cluster(hosts) as options:
        import ray

        from raydlio.launch.ranks.group import RankGroup

        def counted_call(*arguments, **settings):
            calls[0] += 1
            return plain_call(*arguments, **settings)

        calls, plain_call = [0], ray.actor.ActorMethod._remote
        ray.actor.ActorMethod._remote = counted_call
        ray.init(options.pop("address"), logging_level="error")  # One connection for all runs.
        run(1, 1)  # It pays for the imports.
        costs = [run(count, seconds) for count in (1, hosts)]
        ray.shutdown()
    Path(folder, "costs.json").write_text(json.dumps(costs))


if __name__ == "__main__":
    _main(sys.argv[1], *map(int, sys.argv[2:]))
