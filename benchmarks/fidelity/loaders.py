"""The real loaders, each with the workload that both it and raydlio are given.

To add one, write its program in peers/ (see torch_loader.py) and add an entry to `LOADERS`.

Every workload takes 8 *pieces* a step: files, records or row groups. The conditions place their
faults by piece, so they fit any loader.
"""

from dataclasses import dataclass, field

STEP_S = 0.1
PIECES_PER_STEP = 8
AU_BAR_PERCENT = 90
LARGE = ("healthy", "steady", "cold-metadata", "bandwidth")


@dataclass(frozen=True, kw_only=True, eq=False)
class Loader:
    name: str
    program: str
    """In peers/."""
    environment: str | None = "dlio"
    """The flag that names its virtual environment. None is this one, with the dataset libraries."""
    sections: dict
    """Of the workload, in the keys of MLPerf's DLIO."""
    peer_sections: dict = field(default_factory=dict)
    """Keys that only the peer needs."""
    on_s3: bool = False
    pieces_per_file: int = 1
    starving_latency_s: float
    """A latency at which this loader's depth delivers about two thirds of what it needs."""
    tail: tuple[int, float] = (100, 1.0)
    """One piece in so many takes so many seconds."""
    cold_metadata: dict = field(default_factory=lambda: {"first_lookup_s": 0.08})
    """Settings of the storage's `Behaviour`."""
    tolerance_points: float = 2.0
    """Of AU."""
    judges_traffic: bool = False
    """Whether the bytes and requests that the storage sees have targets too."""
    step_s: float = STEP_S
    share_of_steps: float = 1.0
    is_large: bool = False
    """Its peer takes gigabytes. So its cells run one at a time, and only those of `LARGE`."""

    @property
    def uses_mpi(self):
        return self.program == "dlio_rank.py"

    def keys(self, ranks, steps):
        """For about that many steps: each reader gets the same number of files and whole steps."""
        readers = self.sections["reader"]["read_threads"]
        multiple = readers * (PIECES_PER_STEP if self.pieces_per_file == 1 else 1)
        files = multiple * max(1, round(steps * PIECES_PER_STEP / self.pieces_per_file / multiple))
        common = {
            "dataset": {"num_files_train": files * ranks},
            "train": {"epochs": 1, "computation_time": self.step_s},
            "metric": {"au": AU_BAR_PERCENT / 100},
        }
        return merged(self.sections, common)


def merged(keys, changes):
    return keys | {
        name: merged(keys.get(name, {}), value) if isinstance(value, dict) else value
        for name, value in changes.items()
    }


def _hugging_face(dataset, batch_size):
    return Loader(
        name=f"hf-{dataset['format']}",
        program="datasets_loader.py",
        sections={
            "dataset": dataset,
            "reader": {"data_loader": "huggingface", "batch_size": batch_size, "read_threads": 2},
        },
        pieces_per_file=40,
        starving_latency_s=0.3,
        cold_metadata={"open_s": 1.2},
        tolerance_points=3.0,
        judges_traffic=True,
    )


def _large_objects(name, size_bytes, latency_s, window=None, **settings):
    options = {"storage_options": {"prefetch_window": window}} if window else {}
    return Loader(
        name=name,
        program="dlio_rank.py",
        environment="fork",
        sections={
            "dataset": _NPY | {"format": "npz", "record_length_bytes": size_bytes},
            "reader": _PYTORCH,
            "storage": {"storage_library": "s3dlio"} | options,
        },
        peer_sections={
            "framework": "pytorch",
            "reader": {"multiprocessing_context": "forkserver"},
            # Of the dummy sample that a worker hands over. MLPerf's unet3d shrinks it too.
            "dataset": {"record_length_bytes_resize": 4096},
        },
        on_s3=True,
        starving_latency_s=latency_s,
        judges_traffic=True,
        is_large=True,
        **settings,
    )


_NPY = {"format": "npy", "num_samples_per_file": 1, "record_length_bytes": 4096}
_SHARDS = {"num_samples_per_file": 40, "record_length_bytes": 65_536}
_PYTORCH = {"data_loader": "pytorch", "batch_size": 8, "read_threads": 4}
# With the fork's default of 64 reads a worker, an epoch of seconds would be a few rounds of reads.
_WINDOW = {"prefetch_window": 8, "prefetch_workers": 8}

LOADERS = (
    Loader(
        name="torch",
        program="torch_loader.py",
        # PyTorch's default of two batches a worker.
        sections={"dataset": _NPY, "reader": _PYTORCH | {"prefetch_size": 8}},
        starving_latency_s=0.075,
    ),
    Loader(
        name="tfdata",
        program="tf_loader.py",
        sections={
            "dataset": {
                "format": "tfrecord",
                "num_samples_per_file": 20,
                "record_length_bytes": 65_536,
            },
            "reader": {
                "data_loader": "tensorflow",
                "batch_size": 8,
                "read_threads": 4,
                "prefetch_size": 2,
                "transfer_size": 262_144,
            },
        },
        pieces_per_file=20,
        starving_latency_s=0.7,
        # It opens a dozen files at once, and FUSE would look them up in an order left to chance.
        cold_metadata={"open_s": 4.0},
    ),
    Loader(
        name="dlio",
        program="dlio_rank.py",
        sections={"dataset": _NPY, "reader": _PYTORCH | {"prefetch_size": 2}},
        peer_sections={"model": "peer", "framework": "pytorch", "dataset": {"record_length": 4096}},
        starving_latency_s=0.075,
    ),
    Loader(
        name="fork-s3",
        program="dlio_rank.py",
        environment="fork",
        sections={
            "dataset": _NPY,
            "reader": _PYTORCH | {"read_threads": 2},
            "storage": {"storage_library": "s3dlio", "storage_options": _WINDOW},
        },
        peer_sections={"framework": "pytorch", "reader": {"multiprocessing_context": "forkserver"}},
        on_s3=True,
        starving_latency_s=0.3,
        cold_metadata={"first_lookup_s": 0.3},
        tail=(10, 3.0),  # It takes objects as they arrive, which hides a rare slow one.
    ),
    # With larger objects, two cores take the peer seconds to receive a round of 256.
    _large_objects(
        "fork-s3-large", 6_000_000, 14.0, step_s=0.3, cold_metadata={"first_lookup_s": 14.0}
    ),
    _large_objects(
        "fork-s3-ranges",
        34_000_000,
        0.5,
        window=2,
        step_s=1.0,
        share_of_steps=0.25,
        cold_metadata={"first_lookup_s": 1.5},
    ),
    Loader(
        name="fork-parquet",
        program="dlio_rank.py",
        environment="fork",
        sections={
            "dataset": {
                "format": "parquet",
                "num_samples_per_file": 320,
                "record_length_bytes": 8192,
                "parquet": {"row_group_size": 8},
            },
            "reader": _PYTORCH | {"batch_size": 64, "read_threads": 2},
            "storage": {"storage_options": _WINDOW},
        },
        peer_sections={"framework": "pytorch", "reader": {"multiprocessing_context": "fork"}},
        pieces_per_file=40,
        starving_latency_s=0.18,
        # It reads all footers before the first step, and then opens a file for each row group.
        cold_metadata={"open_s": 0.3},
    ),
    Loader(
        name="webdataset",
        program="webdataset_loader.py",
        sections={
            "dataset": _SHARDS | {"format": "webdataset"},
            "reader": _PYTORCH | {"prefetch_size": 8},
        },
        pieces_per_file=40,
        starving_latency_s=0.28,
        cold_metadata={"open_s": 3.0},
        tolerance_points=3.0,
        judges_traffic=True,
    ),
    _hugging_face(
        {
            "format": "parquet",
            "num_samples_per_file": 320,
            "record_length_bytes": 8192,
            "parquet": {
                "row_group_size": 8,
                "columns": [{"name": "data", "dtype": "binary", "size": 8192}],
            },
        },
        batch_size=64,
    ),
    _hugging_face(_SHARDS | {"format": "jsonl"}, batch_size=8),
    _hugging_face(_SHARDS | {"format": "arrow"}, batch_size=8),
    Loader(
        name="memmap",
        program="memmap_loader.py",
        sections={
            "dataset": {
                "format": "tokens",
                "num_samples_per_file": 200,
                "record_dims": [32_768],
                "record_element_type": "uint16",
            },
            "reader": _PYTORCH | {"prefetch_size": 8},
        },
        pieces_per_file=200,
        starving_latency_s=0.13,
        cold_metadata={"open_s": 0.55},
        tolerance_points=3.0,
        judges_traffic=True,
    ),
    Loader(
        name="mds",
        program="mosaic_loader.py",
        environment=None,
        sections={
            "dataset": _SHARDS | {"format": "mds"},
            "reader": _PYTORCH | {"prefetch_size": 8},
        },
        pieces_per_file=40,
        starving_latency_s=0.14,
        cold_metadata={"open_s": 0.065},  # It opens the shard for each sample.
        tolerance_points=3.0,
        judges_traffic=True,
    ),
)
