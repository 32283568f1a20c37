"""How a verb tells its caller, the command or the Python API, that it is to run as a Ray job."""

from __future__ import annotations

import os
import sys

from raydlio.config import origin
from raydlio.config.workload import Workload
from raydlio.errors import UsageError
from raydlio.launch.options import Launch, is_dashboard


class JobNeeded(BaseException):
    """It is no `Exception`, so that nothing on the way takes it for a failure."""

    def __init__(self, address: str, launch: Launch, workload: Workload | None) -> None:
        self.address, self.launch, self.workload = address, launch, workload


def require_cluster_here(launch: Launch, workload: Workload | None = None) -> None:
    """Raises `JobNeeded` if the cluster is behind a dashboard."""
    if origin.mirror:  # This is that job.
        return
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    address = launch.address or ("" if is_connected else os.environ.get("RAY_ADDRESS", ""))
    if not is_dashboard(address):
        if launch.detach:
            raise UsageError("--detach is for a Ray job", "Add --address http://HEAD:8265.")
    elif origin.is_noting():
        raise JobNeeded(address, launch, workload)
    else:
        raise UsageError(
            "only the functions of `raydlio` itself, such as raydlio.run, submit a Ray job",
            "Call one of those, or run this script on the head.",
        )
