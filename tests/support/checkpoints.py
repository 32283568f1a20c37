"""A small transformer, and checkpoint jobs on it that run without Ray."""

from contextlib import ExitStack

from raydlio import Workload
from raydlio.config.locations import checkpoint_location
from raydlio.kinds.checkpoint.driver import Checkpointing
from raydlio.kinds.checkpoint.kind import CHECKPOINT
from raydlio.kinds.checkpoint.settings import CheckpointSettings
from tests.support.ranks import ThreadGroup, run_on

# With 2 ranks, each saves a model file of about 1.6 MB and an optimizer file of about 9.4 MB.
SMALL = {
    "model": {
        "name": "small",
        "type": "transformer",
        "num_layers": 2,
        "parallelism": {"zero_stage": 3},
        "transformer": {"vocab_size": 1001, "hidden_size": 250, "ffn_hidden_size": 500},
    },
    "workflow": {"train": False, "checkpoint": True},
    "checkpoint": {"num_checkpoints_write": 2, "num_checkpoints_read": 2, "fsync": True},
}


def small(changes=None):
    return Workload.from_dict(SMALL).override(changes or {})


def run_checkpoints(folder, changes=None, *, writes=None, reads=None, group=None):
    group = group or ThreadGroup(2)
    workload = CheckpointSettings(
        small(changes), num_checkpoints_write=writes, num_checkpoints_read=reads
    ).chosen
    return run_on(
        group, Checkpointing(workload, group.hosts, checkpoint_location(workload, folder))
    )


def codes(result):
    """But for the warnings that depend on how busy this machine is."""
    found = (warning.code for warning in result.warnings)
    return sorted(code for code in found if code not in ("client_bound", "client_busy"))


def run_with(folder, *ranks_by_host, **keywords):
    """As `raydlio checkpoint` with these settings. By default all ranks are on one host."""
    settings = CheckpointSettings(checkpoint_folder=folder, probe=False, **keywords)
    job = CHECKPOINT.job(settings.completed(ExitStack()))
    return run_on(ThreadGroup(*ranks_by_host or [job.ranks]), job)
