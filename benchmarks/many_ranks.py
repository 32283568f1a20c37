"""A whole run on many real actors and Ray nodes, which must finish with equal steps.

    python -m benchmarks.many_ranks --ranks 200 --nodes 6 --files 70000 --subfolders 200
    python -m benchmarks.many_ranks --ranks 72 --nodes 72 --files 7200 --subfolders 24

The workload is resnet50 on h100 with tiny samples. The same ranks write the files and then read
them for two epochs. All share this machine's cores, so AU means nothing here.
"""

import argparse
import contextlib
import sys
import tempfile
import time

import psutil

import raydlio
from benchmarks.light_cluster import Stages, light_cluster, processes
from raydlio.units import format_bytes

EPOCHS, SAMPLES_PER_FILE, BATCH = 2, 4, 40


class Census(Stages):
    def at_stage(self, label):
        if label == f"epoch {EPOCHS}/{EPOCHS}: preparing":
            self.actors, self.raylets = len(processes("ray::Rank")), len(processes("raylet"))
            self.used_bytes = 0
            for process in (psutil.Process(), *processes("")):
                with contextlib.suppress(psutil.Error):
                    self.used_bytes += process.memory_full_info().pss


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in (("ranks", 200), ("nodes", 6), ("files", 70_000), ("subfolders", 200)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--folder", default=".", help="where the dataset is kept meanwhile")
    args = parser.parse_args()
    workload = raydlio.Workload.preset("resnet50", "h100").override(
        {
            "workflow.generate_data": True,
            "dataset.num_files_train": args.files,
            "dataset.num_subfolders_train": args.subfolders,
            "dataset.num_samples_per_file": SAMPLES_PER_FILE,
            "dataset.record_length_bytes": 256,
            "reader.batch_size": BATCH,
            "reader.read_threads": 2,
            "train.epochs": EPOCHS,
        }
    )
    census, began = Census(), time.monotonic()
    with (
        tempfile.TemporaryDirectory(prefix="raydlio-bench-", dir=args.folder) as folder,
        light_cluster(args.nodes) as options,
    ):
        result = raydlio.run(
            workload,
            data_dir=f"{folder}/data",
            results_dir=folder,
            num_accelerators=args.ranks,
            progress=census,
            **options,
        )
        total_s = time.monotonic() - began

    labels = list(census.began)
    ready = labels[labels.index("starting ranks") + 1]
    start_up_s = census.began[ready] - census.began["starting ranks"]
    expected = EPOCHS * (args.files * SAMPLES_PER_FILE // BATCH // args.ranks)
    steps = sorted(set(result.train.steps_by_rank))
    print(f"{result.status}: {census.actors} actor processes on {census.raylets} raylets")
    print(f"ranks by host: {', '.join(str(host.ranks) for host in result.plan.hosts)}")
    print(f"steps by rank: {steps}, where {expected} are due")
    print(f"start-up of the ranks {start_up_s:.1f} s, in all {total_s:.1f} s")
    print(f"memory of all processes (PSS): {format_bytes(census.used_bytes)}")
    if (steps, census.actors, census.raylets) != ([expected], args.ranks, args.nodes):
        sys.exit("The steps, the actors or the nodes are not as asked.")


if __name__ == "__main__":
    main()
