"""The memory of a rank's process while it trains, beyond its read buffers.

    python -m benchmarks.rank_memory [--ranks 8] [--formats tfrecord npz]

Samples are tiny, so the buffers hold next to nothing, and nothing is subtracted. PSS splits shared
pages among the processes that map them, so it falls with more ranks; USS is a rank's own alone.
The dataset is written by other processes than those that are measured.
"""

import argparse
import tempfile

import raydlio
from benchmarks.light_cluster import light_cluster, processes

EPOCHS = 3


class Sampler(raydlio.Observer):
    def __init__(self):
        self.samples = []

    def progress(self, progress):
        if progress.label == f"epoch {EPOCHS}/{EPOCHS}":
            self.samples.append([rank.memory_full_info() for rank in processes("ray::Rank")])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--formats", nargs="+", default=["tfrecord", "npz"])
    args = parser.parse_args()
    print("format    ranks  largest PSS  largest USS")
    with (
        tempfile.TemporaryDirectory(prefix="raydlio-bench-", dir=".") as folder,
        light_cluster(1) as options,
    ):
        for name in args.formats:
            workload = raydlio.Workload.preset("cosmoflow", "h100").override(
                {
                    "dataset.format": name,
                    "dataset.num_files_train": 100 * args.ranks,
                    "dataset.record_length_bytes": 4096,
                    "dataset.record_length_bytes_stdev": 0,
                    "train.computation_time": 0.01,
                    "train.epochs": EPOCHS,
                }
            )
            common = {"data_dir": f"{folder}/{name}", **options}
            raydlio.datagen(workload, num_processes=1, progress=False, **common)
            sampler = Sampler()
            raydlio.run(
                workload,
                num_accelerators=args.ranks,
                results_dir=folder,
                progress=sampler,
                **common,
            )
            ranks = [rank for sample in sampler.samples for rank in sample]
            pss_mb, uss_mb = (max(getattr(r, kind) for r in ranks) / 1e6 for kind in ("pss", "uss"))
            print(f"{name:8}  {len(sampler.samples[-1]):5}  {pss_mb:8.1f} MB  {uss_mb:8.1f} MB")


if __name__ == "__main__":
    main()
