"""A whole run on many real actors and Ray nodes, which must finish with equal steps.

The workload is resnet50 on h100 with tiny samples. The same ranks write the files and then read
them for two epochs. All share this machine's cores, so AU means nothing here.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import raydlio
from benchmarks.common.figure import Figure
from benchmarks.common.light_cluster import Stages, light_cluster
from benchmarks.common.options import AtLeast
from benchmarks.common.usage import family_pss_bytes, processes
from raydlio.units import GIB

EPOCHS, SAMPLES_PER_FILE, BATCH = 2, 4, 40


class Census(Stages):
    def at_stage(self, label):
        if label == f"epoch {EPOCHS}/{EPOCHS}: preparing":
            self.actors, self.raylets = len(processes("ray::Rank")), len(processes("raylet"))
            self.used_bytes = family_pss_bytes()


def measure(
    *,
    ranks: int = 200,
    nodes: int = 6,
    files: int = 70_000,
    subfolders: Annotated[int, AtLeast(0)] = 200,
    folder: Annotated[Path, "where the dataset is kept meanwhile"] = Path(),
):
    workload = raydlio.Workload.preset("resnet50", "h100").override(
        {
            "workflow.generate_data": True,
            "dataset.num_files_train": files,
            "dataset.num_subfolders_train": subfolders,
            "dataset.num_samples_per_file": SAMPLES_PER_FILE,
            "dataset.record_length_bytes": 256,
            "reader.batch_size": BATCH,
            "reader.read_threads": 2,
            "train.epochs": EPOCHS,
        }
    )
    census, began = Census(), time.monotonic()
    with (
        tempfile.TemporaryDirectory(prefix="raydlio-bench-", dir=folder) as own,
        light_cluster(nodes) as options,
    ):
        result = raydlio.run(
            workload,
            data_dir=f"{own}/data",
            results_dir=own,
            num_accelerators=ranks,
            progress=census,
            **options,
        )
        total_s = time.monotonic() - began

    labels = list(census.began)
    ready = labels[labels.index("starting ranks") + 1]
    start_up_s = census.began[ready] - census.began["starting ranks"]
    expected = EPOCHS * (files * SAMPLES_PER_FILE // BATCH // ranks)
    steps = sorted(set(result.train.steps_by_rank))
    found = (steps, census.actors, census.raylets)
    if found != (due := ([expected], ranks, nodes)):
        sys.exit(f"The steps, the actors and the nodes are {found}, where {due} are due.")
    what = f"{ranks} ranks on {nodes} nodes"
    yield Figure(f"{what}, steps of every rank", expected)
    yield Figure(f"{what}, memory of all processes (PSS)", census.used_bytes / GIB, "GiB")
    yield Figure(f"{what}, whole run", total_s, "s")
    yield Figure(f"{what}, start of the ranks", start_up_s, "s")
