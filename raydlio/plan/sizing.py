"""How large a dataset must be, by MLPerf Storage's rule."""

from raydlio.config.workload import Workload

MEMORY_MULTIPLE = 5  # So that the clients' page caches can hold little of the dataset.
MIN_STEPS_PER_EPOCH = 500


def min_num_files_train(workload: Workload, ranks: int, total_memory_bytes: float) -> int:
    dataset = workload.dataset
    file_bytes = dataset.num_samples_per_file * dataset.sample_bytes
    samples = MIN_STEPS_PER_EPOCH * ranks * workload.reader.batch_size
    return max(
        int(MEMORY_MULTIPLE * total_memory_bytes // file_bytes),
        samples // dataset.num_samples_per_file,
    )
