"""Generate a small dataset, train on it, and look at the steps.

python examples/basic_run.py /mnt/storage/example
"""

import sys

import raydlio

data_dir = sys.argv[1]
workload = raydlio.Workload.preset("cosmoflow", "h100").override(
    {"dataset.num_files_train": 32, "train.epochs": 2}
)

raydlio.datagen(workload, data_dir=data_dir, num_processes=2)
result = raydlio.run(workload, data_dir=data_dir, num_accelerators=2)

print(f"AU {result.train.au_percent:.1f}%, {result.train.samples_per_s:.0f} samples/s")
slowest = result.steps.sort_by([("wait_s", "descending")]).slice(0, 3)
for step in slowest.to_pylist():
    print(f"rank {step['rank']} waited {step['wait_s'] * 1e3:.2f} ms in step {step['step']}")
for warning in result.warnings:
    print(f"warning: {warning.message}")
