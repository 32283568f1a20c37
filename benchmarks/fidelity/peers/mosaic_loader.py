"""Mosaic's StreamingDataset in PyTorch's DataLoader, reading its shards where they lie."""

import atexit
import fcntl
import json
import math
import multiprocessing.util
import tempfile
from pathlib import Path

from streaming import StreamingDataset
from torch.utils.data import DataLoader
from training_loop import train


def write_index(folder, files, dataset):
    """From the workload alone, since looking at the files would warm the storage."""
    samples = dataset["num_samples_per_file"]
    sample_bytes = math.isqrt(dataset["record_length_bytes"]) ** 2
    same = {
        "column_encodings": [f"ndarray:uint8:{sample_bytes}"],
        "column_names": ["data"],
        "column_sizes": [sample_bytes],
        "format": "mds",
        "hashes": [],
        "samples": samples,
        "version": 2,
    } | dict.fromkeys(("compression", "size_limit", "zip_data"))
    raw = {"bytes": samples * sample_bytes, "hashes": {}}
    shards = [same | {"raw_data": raw | {"basename": file}} for file in files]
    Path(folder, "index.json").write_text(json.dumps({"version": 2, "shards": shards}))


def batches(files, workload):
    """Each rank is a job of its own, since the library allows one node on a machine."""
    reader, folder = workload["reader"], tempfile.mkdtemp(dir=Path.cwd())
    write_index(folder, files, workload["dataset"])
    with open("../mosaic.lock", "w") as lock:  # Jobs race for the names of their shared memory.
        fcntl.flock(lock, fcntl.LOCK_EX)
        samples = StreamingDataset(local=folder, batch_size=reader["batch_size"])
    # It frees that memory at exit, which a forked rank skips.
    multiprocessing.util.Finalize(None, atexit._run_exitfuncs, exitpriority=0)
    return DataLoader(samples, batch_size=reader["batch_size"], num_workers=reader["read_threads"])


if __name__ == "__main__":
    train(batches)
