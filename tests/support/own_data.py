"""Inspects a folder, and runs the workload that it gives, without Ray."""

from raydlio import Workload
from raydlio.dataset.own.inspection import inspect_on, with_glob
from tests.support.ranks import ThreadGroup, train_on_threads


def inspected(place, ranks=None, **params):
    given = with_glob(
        Workload().override(params | {"reader.batch_size": 1, "train.computation_time": 0}), place
    )
    return inspect_on(ThreadGroup(1), given, place, ranks)


def trained(found, ranks=1, **params):
    return train_on_threads(Workload.from_dict(found.workload).override(params), None, ranks)


def steps(found):
    (count,) = trained(found).train.steps_by_rank
    return count


def codes(found):
    return [each.code for each in found.warnings]


def put(folder, names, content=b"x" * 1000):
    """`names` are a list, or words."""
    for name in names.split() if isinstance(names, str) else names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
