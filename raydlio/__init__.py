"""A storage benchmark for ML: the MLPerf Storage and DLIO workloads on Ray.

`__init__.pyi` lists the public names. Each is loaded on first use, because every rank imports this
package too.
"""

import functools
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

__version__ = "0.3.0"


@functools.cache
def _homes() -> dict[str, str]:
    """The module of each public name."""
    stub = Path(__file__).with_suffix(".pyi").read_text()
    return {name: module for module, name in re.findall(r"^from (\S+) import (\w+)", stub, re.M)}


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return sorted(_homes())
    if name in _homes():
        found = getattr(import_module(_homes()[name]), name)
        return import_module("raydlio.api.checking").checked(found) if name.islower() else found
    if name.islower() and not name.startswith("_") and not find_spec(f"raydlio.{name}"):
        verb = import_module("raydlio.api.checking").verb_of_plug_in(name)
        if verb:
            return verb
    raise AttributeError(f"module 'raydlio' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_homes()})
