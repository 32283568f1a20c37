"""Sweep two settings on your own Ray connection, into one table that is also saved as sweep.csv.

RAY_ADDRESS=auto python examples/sweep_table.py /mnt/storage/example
"""

import itertools
import os
import sys

import pyarrow as pa
import pyarrow.csv
import ray

import raydlio

data_dir = sys.argv[1]
workload = raydlio.Workload.preset("cosmoflow", "h100").override(
    {"dataset.num_files_train": 32, "train.epochs": 1}
)

ray.init(
    os.environ.get("RAY_ADDRESS")
)  # Every call below uses this connection, and leaves it open.
raydlio.datagen(workload, data_dir=data_dir, num_processes=1)

rows = []
for accelerators, threads in itertools.product((1, 2), (1, 4)):
    result = raydlio.run(
        workload.override({"reader.read_threads": threads}),
        data_dir=data_dir,
        num_accelerators=accelerators,
        progress=False,
    )
    rows.append(
        {
            "accelerators": accelerators,
            "read_threads": threads,
            "au_percent": round(result.train.au_percent, 1),
            "samples_per_s": round(result.train.samples_per_s, 1),
            "results_path": result.results_path,
        }
    )

table = pa.Table.from_pylist(rows)
pyarrow.csv.write_csv(table, "sweep.csv")
for row in (table.column_names, *(row.values() for row in rows)):
    print(*(f"{cell:>13}" for cell in row), sep="  ")
