"""Packs an order with this very raydlio, and submits it as a Ray job."""

from __future__ import annotations

import os
import pickle
import secrets
import shlex
import time
import zlib
from typing import TYPE_CHECKING

import raydlio
from raydlio.errors import UsageError
from raydlio.launch.jobs import bootstrap
from raydlio.launch.jobs.dashboard import MOST_PACKAGE_BYTES, Dashboard
from raydlio.launch.jobs.order import ORDER_FILE, SEALED_FILE, Order, too_large
from raydlio.launch.jobs.parcel import PROTOCOL
from raydlio.launch.options import Launch
from raydlio.launch.supply import bundle
from raydlio.metrics.progress import Observer, Progress

if TYPE_CHECKING:
    from raydlio.launch.jobs.sealing import Seal

MARK = "raydlio"
"""In the metadata of a job that raydlio submitted: its version."""
_STOP_WAIT_S = 120  # For a stopped job to save and clean up. Ray would kill it after 3.
# The `python` on a head's PATH need not be the one that runs Ray. The job's supervisor is, and it
# imports this file, since Ray puts the working directory on its import path.
_PYTHON = "RAYDLIO_JOB_PYTHON"
_SITECUSTOMIZE = f"import os, sys\nos.environ['{_PYTHON}'] = sys.executable\n"


class Submission:
    """`module` is what the head runs once it has raydlio's libraries."""

    def __init__(self, order: Order, verb: str, launch: Launch, module: str) -> None:
        self.job = f"raydlio-{verb}-{time.strftime('%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        self._launch, self._module = launch, module
        self.seal: Seal | None = None
        self._wheels = bundle.wheels_in(os.fspath(launch.wheels)) if launch.wheels else []
        content, name = zlib.compress(pickle.dumps(order, PROTOCOL)), ORDER_FILE
        if order.may_hold_secret:
            from raydlio.launch.jobs.sealing import Seal

            self.seal = Seal()
            content, name = self.seal.close(content), SEALED_FILE
        self._package = bundle.archive_of(
            [(name, content), ("sitecustomize.py", _SITECUSTOMIZE.encode())]
        )
        if len(self._package) > MOST_PACKAGE_BYTES:
            if not order.files:
                raise UsageError("the input is too large for a Ray job", "Ray takes 100 MiB.")
            raise too_large(max(order.files, key=os.path.getsize))
        for wheel in self._wheels:
            if wheel.stat().st_size > MOST_PACKAGE_BYTES:
                raise too_large(str(wheel))

    def submit(self, dashboard: Dashboard, observer: Observer) -> None:
        observer.progress(Progress("sending raydlio to the cluster"))
        modules = [dashboard.upload(bundle.code_archive())]
        for done, wheel in enumerate(self._wheels):
            observer.progress(Progress("uploading wheels", done, len(self._wheels), "wheels"))
            named = f"{bundle.WHEELS}/{wheel.name}", wheel.read_bytes()
            modules.append(dashboard.upload(bundle.archive_of([named])))
        words = ["-m", bootstrap.__name__, self._module, f"{self._launch.startup_timeout:g}"]
        dashboard.submit(
            self.job,
            f'exec "${{{_PYTHON}:-python}}" {shlex.join(words)}',
            metadata={MARK: raydlio.__version__},
            runtime_env={
                "working_dir": dashboard.upload(self._package),
                "py_modules": modules,
                "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_WAIT_S)},
            },
        )

    def hand_over(self, dashboard: Dashboard, recipient: str, path: str) -> None:
        """Send the order's key, by a job of one line."""
        assert self.seal
        errand = f"echo {self.seal.key_for(recipient)} > {shlex.quote(path)}"
        dashboard.submit(f"{self.job}-key", errand)
