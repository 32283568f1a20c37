"""Measure a run while a neighbour loads the same storage, and cancel the neighbour after it.

python examples/side_by_side.py /mnt/storage/example
"""

import sys

import raydlio

data_dir = sys.argv[1]
workload = raydlio.Workload.preset("cosmoflow", "h100").override(
    {"dataset.num_files_train": 32, "train.epochs": 2, "reader.odirect": True}
)
endless = workload.override({"workflow.generate_data": True, "train.epochs": 100_000})

with raydlio.start(endless, data_dir=data_dir, num_accelerators=1) as neighbour:
    while not neighbour.progress.label.startswith("epoch"):
        if neighbour.wait(0.05):
            neighbour.result()  # It has ended early, and this raises the cause.

    measured = raydlio.start(workload, data_dir=data_dir, num_accelerators=1)
    while not measured.wait(1):
        print(f"measured: {measured.progress.label}; neighbour: {neighbour.progress.label}")
    print(f"AU beside the neighbour: {measured.result().train.au_percent:.1f}%")

    neighbour.cancel()
    try:
        neighbour.result()
    except raydlio.Interrupted as interrupted:
        print(f"the neighbour was {interrupted.result.status}: {interrupted.result.results_path}")
