"""raydlio's verbs with threads for ranks, and in processes that stop at a chosen moment."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import tempfile
from unittest.mock import patch

import psutil

import raydlio
from raydlio.output.progress import showing
from raydlio.storage.registry import storage_class
from tests.support.checkpoints import small
from tests.support.command import eventually
from tests.support.ranks import ThreadGroup
from tests.support.workloads import tiny

DATASETS = {
    "npy": tiny(dataset={"format": "npy", "num_files_train": 4, "record_length_bytes": 16384}),
    "csv": tiny(dataset={"format": "csv", "num_files_train": 4}),
    "tfrecord": tiny(dataset={"format": "tfrecord", "num_files_train": 4}),
}
DATA = (".npy", ".pt", ".safetensors", ".bin")
SUITE = """jobs:
  - {name: save, kind: checkpoint, model: llama3-8b, num_processes: 1, probe: false,
     num_checkpoints_write: 1, params: {checkpoint.scale: 0.00001}}
  - {name: load, kind: model-load, model: llama3-8b, scale: 0.0001, probe: false}
"""


def datagen(place, results, kind="npy", overwrite=False):
    return raydlio.datagen(DATASETS[kind], data_dir=place, num_processes=1, overwrite=overwrite)


def train(place, results, kind="npy"):
    """It generates its data, and saves a checkpoint beside it."""
    saving = {
        "workflow.checkpoint": True,
        "checkpoint.scale": 0.01,
        "model": small().to_dict()["model"],
    }
    workload = DATASETS[kind].override(
        {"workflow.generate_data": True, "reader.batch_size": 1, **saving}
    )
    places = {"data_dir": place, "checkpoint_folder": place, "results_dir": results}
    return raydlio.run(workload, num_accelerators=1, probe=False, **places)


def checkpoint(place, results, saves=1):
    """Its larger file takes an upload in parts, where those have 5 MiB."""
    counts = {"num_checkpoints_write": saves, "num_checkpoints_read": 1, "num_processes": 1}
    workload = small({"checkpoint.scale": 0.5})
    return raydlio.checkpoint(
        workload, checkpoint_folder=place, results_dir=results, probe=False, **counts
    )


def model_load(place, results, keep=False):
    model = {"model": "llama3-8b", "scale": 0.0001, "keep": keep}
    return raydlio.model_load(model_dir=place, results_dir=results, probe=False, **model)


def kvcache(place, results):
    load = {"duration": 0.2, "rate": 10, "scale": 0.001, "layout": "vllm", "prefill_rate": 1e6}
    return raydlio.kvcache(
        model="tiny-1b", cache_dir=place, num_accelerators=1, results_dir=results, **load
    )


def suite(place, results, keep=False, resume=False):
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        print(SUITE, file=file, flush=True)
        budgets = {"time_budget": "10m", "space_budget": "1GiB", "keep_data": keep}
        return raydlio.suite(
            data_dir=place, file=file.name, results_dir=results, resume=resume, **budgets
        )


def clean(place, results):
    return raydlio.clean(place)


@contextlib.contextmanager
def without_ray():
    """All of a job then runs in this process, and touches one file at a time."""

    @contextlib.contextmanager
    def start_ranks(session, ranks, **_):
        group = ThreadGroup(ranks)
        group.observer = session.observer
        yield group

    stand_ins = {
        "runner.session.Session.start_ranks": start_ranks,
        "runner.session.Session.connect": lambda _: None,
        "launch.cluster.capacity.most_ranks": lambda launch, wanted, *_: (wanted, ""),
        "launch.cluster.capacity.Clients": lambda *_: None,
        "runner.first_host.cluster": lambda *_: contextlib.nullcontext(),
        "runner.session.showing": lambda given: showing(given is not True and given),
        "results.storage_process.StorageProcess.run": lambda _, root, s, call, *given: call(*given),
        "launch.ranks.live_metrics.published": lambda *_: contextlib.nullcontext(),
        "studies.suite.turns.MOST_RUNS": 1,
        "dataset.writer._write_threads": lambda *_: 1,
        "rank.workspace._THREADS": 1,
    }
    with contextlib.ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(f"raydlio.{name}", stand_in))
        yield


class Stopped:
    """A verb in a process of its own, which is stopped, and so still lives.

    `moment` is a number of steps, and the endings of the keys that count. A step is a chunk that
    it has handed to the storage below `root`, or a file that it has deleted there.
    """

    def __init__(self, root, moment, verb, *arguments, **keywords):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            [__name__, "raydlio.studies.suite.run", "raydlio.launch.ranks.live_metrics"]
        )
        order = (dict(os.environ), root, moment, verb, arguments, keywords)
        self._process = context.Process(target=_run_until, args=order, daemon=True)
        self._process.start()
        self.pid = self._process.pid
        eventually(self._has_halted)

    def go_on(self):
        """To its end. Returns 0, or the exit status that the command would have."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGCONT)
        self._process.join(120)
        assert self._process.exitcode in (0, 11, 12), "it hung, or ended with a traceback"
        return self._process.exitcode % 10

    def kill(self):
        self._process.kill()
        self._process.join()

    def _has_halted(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return True


def _run_until(env, root, moment, verb, arguments, keywords):
    os.environ.update(env)
    kind, taken = storage_class(root), itertools.count(1)
    write, delete = kind.write, kind.delete

    def step(storage, key):
        if storage.root.startswith(root) and key.endswith(moment[1]) and next(taken) == moment[0]:
            signal.raise_signal(signal.SIGSTOP)  # After `os.kill`, this thread would run on.

    def stepping_write(storage, key, chunks, **options):
        def stepping():
            for chunk in chunks:
                yield chunk
                step(storage, key)

        # The stop comes before any check that `chunks` makes at its end.
        return write(storage, key, stepping(), **options)

    kind.write = stepping_write
    kind.delete = lambda storage, key: (delete(storage, key), step(storage, key))
    try:
        with without_ray():
            verb(*arguments, **keywords)
    except raydlio.RaydlioError as error:
        os._exit(10 + error.exit_status)
    os._exit(0)
