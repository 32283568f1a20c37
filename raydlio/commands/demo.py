"""`demo`: generate a small dataset here, train on it, and remove it."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Mapping
from typing import Any, Unpack

from raydlio.commands.clean.run import clean
from raydlio.config.locations import PathLike
from raydlio.config.workload import Workload
from raydlio.errors import RaydlioError
from raydlio.kinds.training.result import Result
from raydlio.kinds.training.run import run
from raydlio.launch.options import LaunchOptions
from raydlio.units import MIB

# unet3d with samples of 2 MiB in place of 140, and a shorter step: 336 MiB and a few seconds.
_SHRUNK = {
    "model.name": "unet3d-demo",
    "workflow.generate_data": True,
    "dataset.record_length_bytes": 2 * MIB,
    "dataset.record_length_bytes_stdev": MIB // 2,
    "train.computation_time": 0.1,
    "train.epochs": 3,
}


def demo(
    *,
    data_dir: PathLike | None = None,
    num_accelerators: int = 2,
    results_dir: PathLike | None = None,
    params: Mapping[str, Any] | None = None,
    **options: Unpack[LaunchOptions],
) -> Result:
    """The dataset is kept only if `data_dir` is given."""
    workload = Workload.preset("unet3d", "h100").override(_SHRUNK).override(params or {})
    # The working directory comes first, since /tmp is often memory and not a disk.
    here = os.getcwd() if os.access(".", os.W_OK) else tempfile.mkdtemp(prefix="raydlio-")
    with contextlib.ExitStack() as stack:
        if data_dir is None:
            data_dir = tempfile.mkdtemp(prefix="raydlio-demo-", dir=here)
            stack.callback(_remove, data_dir)
            if not options.get("hosts") and not options.get("hostfile"):
                options["hosts"] = "localhost"
        return run(
            workload,
            data_dir=data_dir,
            num_accelerators=num_accelerators,
            results_dir=results_dir or os.path.join(here, "results"),
            **options,
        )


def _remove(folder: str) -> None:
    with contextlib.suppress(RaydlioError, OSError):  # It stays if anything else is in it.
        clean(folder, progress=False)
        os.rmdir(folder)
