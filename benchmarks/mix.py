"""Training and a model load share storage with a bandwidth cap. Their rates must add up to it."""

import sys
import tempfile
from pathlib import Path

import yaml

import raydlio
from benchmarks.common.figure import beside
from raydlio.output.terminal import summary
from tests.support.delays import Behaviour
from tests.support.slow_filesystem import slow_filesystem

CAP_BYTES_PER_S = 40e6
PARAMS = {
    "dataset.num_files_train": 420,
    "dataset.record_length_bytes": 1_000_000,
    "dataset.record_length_bytes_stdev": 0,
    "train.epochs": 1,
    "train.computation_time": 0.2,
}


def measure():
    with tempfile.TemporaryDirectory(dir=".") as root:
        options = {"results_dir": f"{root}/results", "progress": False}
        workload = raydlio.Workload.preset("unet3d").override(PARAMS)
        raydlio.datagen(workload, data_dir=f"{root}/data/train", progress=False)
        model = {"model": "llama3-8b", "scale": 0.015, "keep": True}
        raydlio.model_load(model_dir=f"{root}/data/model", **model, **options)
        with slow_filesystem(f"{root}/data", Behaviour(bytes_per_s=CAP_BYTES_PER_S)) as mount:
            train = {"model": "unet3d", "params": PARAMS, "num_accelerators": 1}
            jobs = [
                {
                    "kind": "training",
                    "data_dir": f"{mount.addresses[0]}/train",
                    "probe": False,
                    **train,
                },
                {
                    "kind": "model-load",
                    "model_dir": f"{mount.addresses[0]}/model",
                    "probe": False,
                    "strategy": "all",
                    "start": 2,
                },
            ]
            (file := Path(root, "mix.yaml")).write_text(yaml.safe_dump({"jobs": jobs}))
            result = raydlio.mix(file, **options)
    print(summary(result), file=sys.stderr)
    rate = sum(job.together["read_bytes_per_s"] for job in result.jobs)
    what, cap = "Training and a model load together", CAP_BYTES_PER_S / 1e6
    yield beside(what, rate / 1e6, "MB/s", "the storage's cap", cap, at_least=0.9, at_most=1.1)
