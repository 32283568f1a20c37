"""Running raydlio and DLIO 2.0.0 on one workload, and measuring each the same way."""

import json
import os
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import psutil
import yaml

import raydlio
from benchmarks.common.usage import Sampler, busy_cpu_s, cpu_s, processes, pss_bytes
from raydlio.units import GIB


@dataclass(frozen=True)
class Measured:
    au_percent: float
    samples_per_s: float
    cpu_s_per_gib: float
    """Of the whole machine, during the epochs."""
    rank_bytes: float
    """PSS of one rank with its workers."""
    first_step_s: float | None = None
    read_bytes_per_s: float | None = None
    rank_cpu_s_per_gib: float | None = None
    """The part of `cpu_s_per_gib` that the ranks' processes take."""


class _Witness(raydlio.Observer):
    """Asks the kernel, just before and just after each epoch, what the ranks have done."""

    def __init__(self):
        self.totals, self.rank_bytes = [0, 0, 0, 0], 0
        self._ranks = self._before = None

    def progress(self, progress):
        if progress.label.endswith("preparing"):
            self._ranks = self._ranks or processes("ray::Rank")
            self._before = self._now()
        elif progress.unit == "steps" and progress.done == progress.total and self._before:
            after = self._now()
            self.totals = [
                t + a - b for t, a, b in zip(self.totals, after, self._before, strict=True)
            ]
            self._before = None
            # The fork server shares the ranks' pages, so its part of them counts too.
            family = {*self._ranks, *(rank.parent() for rank in self._ranks)}
            self.rank_bytes = pss_bytes(family) / len(self._ranks)

    def _now(self):
        read_bytes = sum(rank.io_counters().read_chars for rank in self._ranks)
        return time.time(), busy_cpu_s(), sum(map(cpu_s, self._ranks)), read_bytes


def run_raydlio(workload, data, ranks=1):
    witness = _Witness()
    with tempfile.TemporaryDirectory() as results:
        result = raydlio.run(
            workload, data_dir=data, num_accelerators=ranks, results_dir=results, progress=witness
        )
    wall_s, machine_s, ranks_s, kernel_bytes = witness.totals
    train, plan = result.train, result.plan
    samples = plan.epochs * plan.steps_per_epoch * plan.batch_size * ranks
    claimed_s = sum(epoch.duration_s for epoch in train.epochs)
    slept_s = result.steps["compute_s"].to_numpy().mean()
    # Speed must not come from fewer bytes, a shorter sleep or another clock.
    due_bytes = 0 if data == "null://" else samples * workload.dataset.sample_bytes
    assert train.bytes_read >= 0.97 * due_bytes, "too few bytes"
    assert 0 <= kernel_bytes - train.bytes_read < 0.01 * train.bytes_read + ranks * 4e6, "bytes"
    assert 0 <= wall_s - claimed_s < 0.02 * claimed_s + 0.5 * plan.epochs, "the clocks disagree"
    assert slept_s >= 0.999 * workload.train.computation_time.mean_s, "too little sleep"
    per_gib = GIB / train.bytes_read if due_bytes else 0.0
    return Measured(
        train.au_percent,
        train.samples_per_s,
        machine_s * per_gib,
        witness.rank_bytes,
        read_bytes_per_s=train.read_bytes_per_s,
        rank_cpu_s_per_gib=ranks_s * per_gib,
    )


class Dlio:
    def __init__(self, venv):
        self._program = str(Path(venv, "bin", "dlio_benchmark").absolute())

    def train(self, workload, data, ranks=1, memory=False):
        """Asking for the memory costs CPU time, so such a run is good for nothing else."""

        def family_bytes():
            family = psutil.Process().children(recursive=True)
            return pss_bytes(family) if memory else 0

        began = time.time()
        with (
            tempfile.TemporaryDirectory() as out,
            Sampler(busy_cpu_s, 0.02) as cpu,
            Sampler(family_bytes, 0.5) as pss,
        ):
            self._call(workload, data, ranks, Path(out), {"train": True})
            metric = json.loads(Path(out, "summary.json").read_text())["metric"]
            epochs = json.loads(Path(out, "per_epoch_stats.json").read_text()).values()
        spans = [[_seconds(epoch["block1"][end]) for end in ("start", "end")] for epoch in epochs]
        plan = raydlio.plan(workload, num_accelerators=ranks)
        samples = plan.epochs * plan.steps_per_epoch * plan.batch_size * ranks
        return Measured(
            metric["train_au_mean_percentage"],
            metric["train_throughput_mean_samples_per_second"],
            sum(cpu.between(*span) for span in spans)
            / (samples * workload.dataset.sample_bytes / GIB),
            max(pss.values) / ranks,
            first_step_s=spans[0][0] - began,
        )

    def generation_s(self, workload, data, ranks):
        """Without DLIO's start-up, and with the sync that it leaves out."""
        with tempfile.TemporaryDirectory() as out:
            log = self._call(workload, data, ranks, Path(out), {"generate_data": True})
        began = time.monotonic()
        os.sync()
        sync_s = time.monotonic() - began
        start, end = (
            _seconds(re.search(rf"(\S+) {words}", log)[1])
            for words in ("Starting data generation", "Generation done")
        )
        return end - start + sync_s

    def _call(self, workload, data, ranks, out, workflow):
        (out / "workload").mkdir()
        keys = _dlio_keys(workload, data) | {"output": {"folder": str(out)}}
        keys["workflow"] = {"train": False, "generate_data": False} | workflow
        (out / "workload" / "peer.yaml").write_text(yaml.safe_dump(keys))
        command = [
            *("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
            *("--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo", "-np", str(ranks)),
            *(self._program, "workload=peer", f"++hydra.run.dir={out}", f"--config-dir={out}"),
        ]
        env = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS")}
        done = subprocess.run(
            command, cwd=out, env=env, capture_output=True, text=True, timeout=900
        )
        if done.returncode:
            raise RuntimeError(f"DLIO failed:\n{done.stderr[-3000:]}")
        return done.stdout + done.stderr


def _dlio_keys(workload, data):
    """In the spellings of 2.0.0, which ignores the later ones without a word."""
    dataset, reader = workload.dataset, workload.reader
    loader = "tensorflow" if dataset.format == "tfrecord" else "pytorch"
    shuffles = {
        key: value
        for key in ("file_shuffle", "sample_shuffle")
        if (value := getattr(reader, key)) != "off"
    }
    resize = {"unet3d": 2_097_152, "resnet50": 150_528}.get(workload.preset_name, 0)
    return {
        "model": "peer",
        "framework": loader,
        "dataset": {
            "data_folder": str(data),
            "format": dataset.format,
            "num_files_train": dataset.num_files_train,
            "num_samples_per_file": dataset.num_samples_per_file,
            "record_length": dataset.record_length_bytes,
            "record_length_stdev": dataset.record_length_bytes_stdev,
            "record_length_resize": resize,
        },
        "reader": {
            "data_loader": loader,
            "batch_size": reader.batch_size,
            "read_threads": reader.read_threads,
            "computation_threads": 8 if workload.preset_name == "resnet50" else 1,
            "prefetch_size": reader.prefetch_size,
            "shuffle_size": 2,
            **shuffles,
        },
        "train": {
            "epochs": workload.train.epochs,
            "computation_time": workload.train.computation_time.mean_s,
        },
    }


def _seconds(local_time):
    return datetime.fromisoformat(local_time).timestamp()
