"""`demo`: generate a small dataset here, train on it, and remove it."""

from __future__ import annotations

import contextlib
import os
import tempfile

from raydlio.commands.clean import clean
from raydlio.config import origin
from raydlio.config.command_line import command_line
from raydlio.config.locations import PathLike
from raydlio.config.settings import option, verb
from raydlio.config.value_types import HowMany
from raydlio.config.workload import Workload
from raydlio.config.workload_settings import ParamSettings
from raydlio.errors import RaydlioError
from raydlio.kinds.training.kind import TRAINING
from raydlio.kinds.training.result import Result
from raydlio.kinds.training.settings import TrainingSettings
from raydlio.runner.settings import RunSettings
from raydlio.units import MIB

# unet3d with samples of 512 KiB in place of 140 MiB, and a shorter step: 336 MiB and a few seconds.
# It is one epoch, since several short ones would each wait for their first batch.
_SHRUNK = {
    "model.name": "unet3d-demo",
    "workflow.generate_data": True,
    "dataset.num_files_train": 672,
    "dataset.record_length_bytes": MIB // 2,
    "dataset.record_length_bytes_stdev": MIB // 8,
    "train.computation_time": 0.1,
    "train.epochs": 1,
}


class DemoSettings(ParamSettings, RunSettings, group="demo"):
    data_dir: PathLike | None = option(
        "keep the dataset in this folder or s3://bucket/prefix (default: a temporary folder here)",
        default=None,
        flags="--* -dd",
        metavar="D",
    )
    num_accelerators: HowMany = option("simulated accelerators", default=2, flags="--* -na")


@verb(DemoSettings)
def demo(settings: DemoSettings) -> Result:
    """Generate a small dataset, train on it, and remove it unless `data_dir` is given."""
    workload = Workload.preset("unet3d", "h100").override(_SHRUNK)
    # The working directory comes first, since /tmp is often memory and not a disk.
    here = os.getcwd() if os.access(".", os.W_OK) else tempfile.mkdtemp(prefix="raydlio-")
    keywords = settings.as_keywords()
    keywords["results_dir"] = settings.results_dir or os.path.join(here, "results")
    with contextlib.ExitStack() as stack:
        if settings.data_dir is None:
            keywords["data_dir"] = tempfile.mkdtemp(
                prefix="raydlio-demo-", dir=None if origin.mirror else here
            )
            stack.callback(_remove, keywords["data_dir"])
            if not settings.hosts and not settings.hostfile:
                keywords["hosts"] = "localhost"
        return TRAINING.run(TrainingSettings(workload, **keywords), command_line("demo", settings))


def _remove(folder: str) -> None:
    with contextlib.suppress(RaydlioError, OSError):  # It stays if anything else is in it.
        clean(folder, progress=False)
        os.rmdir(folder)
