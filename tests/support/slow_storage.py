"""A small dataset on the S3 server, with steps so long that a fault dwarfs any noise."""

import tempfile
from pathlib import Path

from tests.support.workloads import tiny, write_dataset

SAMPLE_BYTES = 64 << 10
STEP_S = 0.2
BYTES_PER_ACCELERATOR_S = SAMPLE_BYTES / STEP_S

SLOW = tiny(
    dataset={"num_files_train": 120, "record_length_bytes": SAMPLE_BYTES},
    reader={"batch_size": 1, "read_threads": 2},
    train={"computation_time": STEP_S},
    storage={"storage_options": {"prefetch_window": 1}},
)
ANY_AU = {"metric.au": 0.01}
"""A bar that storage with no fault meets on any machine."""
_uploaded = {}


def uploaded(server):
    """The location of SLOW's files, which are written once."""
    if server not in _uploaded:
        bucket = server.new_bucket()
        with tempfile.TemporaryDirectory() as folder:
            for file in write_dataset(SLOW, Path(folder)).rglob("*.npz"):
                server.request("PUT", f"{bucket}/{file.relative_to(folder)}", file.read_bytes())
        _uploaded[server] = f"s3://{bucket}"
    return _uploaded[server]
