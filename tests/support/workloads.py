"""Small workloads, and datasets for them that are written without Ray."""

import yaml

from raydlio import Workload
from raydlio.dataset import writer
from raydlio.rank.context import RankContext

TINY = {
    "dataset.format": "npz",
    "dataset.num_files_train": 24,
    "dataset.record_length_bytes": 4096,
    "reader.batch_size": 2,
    "reader.read_threads": 2,
    "reader.file_shuffle": "seed",
    "train.computation_time": 0.002,
}


def tiny(**sections):
    """`tiny(dataset={"format": "tfrecord"}, train={"epochs": 2})`"""
    return Workload.from_dict({"model": {"name": "tiny"}}).override(TINY).override(sections)


def write_dataset(workload, location):
    """With no manifest, as DLIO would leave it."""
    context = RankContext()
    writer.set_up(context, workload, str(location))
    writer.write(context, [writer.recipe_of(workload).recovered(None)])
    return location


def save(workload, path):
    """As a file for `--config`."""
    path.write_text(yaml.safe_dump(workload.to_dict()))
    return path
