"""A job's first process, on a head that may have Ray and nothing else.

It installs what the head lacks, and then becomes the module that its argument names.
"""

from __future__ import annotations

import json
import logging
import os
import platform
import sys
from typing import NoReturn

from raydlio.errors import ClusterError, RaydlioError
from raydlio.launch.jobs.outbox import JOB_CONFIG, Outbox, job_config
from raydlio.launch.supply import SUPPLY_FOLDER, bundle, node

_PYTHONS = ((3, 11), (3, 12), (3, 13))


def _libraries_folder(outbox: Outbox, timeout_s: float) -> str:
    if sys.version_info[:2] not in _PYTHONS:
        raise ClusterError(
            f"the cluster's Ray runs on Python {platform.python_version()}",
            "raydlio needs 3.11 to 3.13 there. Ray's images have tags such as 2.61.0-py312.",
        )
    survey = node.survey(bundle.needs(), str(outbox.logs.with_name(SUPPLY_FOLDER)))
    if survey["libraries"] not in ("", *survey["ready"]):
        import ray

        from raydlio.launch.supply.installing import Nodes

        print(f"installing {' '.join(survey['lacks'])}", flush=True)
        ray.init(log_to_driver=False, logging_level=logging.ERROR)
        try:
            here = ray.get_runtime_context().get_node_id()
            nodes = Nodes({here: "the head"}, outbox, timeout_s)
            nodes.install({here: survey}, bundle.wheels_of_job())
        finally:
            ray.shutdown()
    return survey["libraries"]


def main(module: str, timeout_s: str) -> NoReturn:
    outbox = Outbox.of_this_job()
    assert outbox, "this is no Ray job"
    # The ranks get only what their nodes lack, and not all that the job has brought.
    os.environ[JOB_CONFIG] = json.dumps(job_config() | {"runtime_env": {}})
    environ = dict(os.environ)  # Ray changes it.
    try:
        libraries = _libraries_folder(outbox, float(timeout_s))
    except RaydlioError as error:
        print(f"error: {error}", file=sys.stderr)
        outbox.tell(failed={"message": error.message, "hint": error.hint})
        sys.exit(error.exit_status)
    path = [libraries, *environ.get("PYTHONPATH", "").split(os.pathsep)]
    others = (each for each in path if each and os.path.realpath(each) != os.getcwd())
    environ["PYTHONPATH"] = os.pathsep.join(others)
    os.execve(sys.executable, [sys.executable, "-P", "-m", module], environ)


if __name__ == "__main__":
    main(*sys.argv[1:])
