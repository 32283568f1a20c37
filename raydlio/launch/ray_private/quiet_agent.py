"""Runs the script of Ray's dashboard agent, without the part that sends events to a dashboard.

Where there is no dashboard, that part asks the GCS for one and logs a traceback, every second.
"""

import contextlib
import runpy
import sys
from importlib import import_module

if __name__ == "__main__":
    with contextlib.suppress(ImportError, AttributeError):
        part = import_module("ray.dashboard.modules.event.event_agent").EventAgent
        part.__ray_dashboard_module_enable__ = False
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
