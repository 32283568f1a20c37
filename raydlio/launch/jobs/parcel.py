"""How a job ended, as bytes that are safe to open on another machine and in another Python.

Others may be able to write on a shared cluster, so a parcel can name only classes of plain data.
"""

from __future__ import annotations

import dataclasses
import enum
import io
import os
import pickle
import sys
from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any

from raydlio.errors import ClusterError, Interrupted, RaydlioError

PROTOCOL = 5
_PLAIN = {
    "builtins": ("set", "frozenset", "range", "slice", "bytearray", "str", "int", "float", "bool"),
    "collections": ("Counter", "OrderedDict"),
    "datetime": ("datetime", "timedelta", "timezone"),
}
_TEXT, _TABLE = b"S", b"T"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ended:
    value: Any = None
    """What the function returned. A command returns its exit status."""
    error: RaydlioError | Interrupted | None = None
    shown: tuple[tuple[Any, str], ...] = ()
    """Each answer that a command would have printed: the value, and its text."""
    is_command: bool = False


def pack(ended: Ended, paths: Collection[str] = ()) -> bytes:
    """Text with one of these `paths` is marked, for the reader to put its own in."""

    class Packer(pickle.Pickler):
        def persistent_id(self, value: Any) -> bytes | None:
            if type(value) is str and any(path in value for path in paths):
                return _TEXT + value.encode(errors="surrogatepass")
            if (arrow := sys.modules.get("pyarrow")) and isinstance(value, arrow.Table):
                # A command prints no table, and saves each beside its result.
                return _TABLE + (b"" if ended.is_command else _parquet(value))
            return None

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, os.PathLike):
                return str, (os.fspath(value),)
            if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
                return type(plain := value.item()), (plain,)
            return NotImplemented

    Packer(content := io.BytesIO(), PROTOCOL).dump(ended)
    return content.getvalue()


def unpack(content: bytes, packages: Collection[str], localized: Callable[[str], str]) -> Ended:
    """`packages` are the top modules whose data classes it may hold."""

    class Opener(pickle.Unpickler):
        def persistent_load(self, marked: bytes) -> Any:
            if marked.startswith(_TEXT):
                return localized(marked[1:].decode(errors="surrogatepass"))
            return _table(marked[1:]) if marked[1:] else None

        def find_class(self, module: str, name: str) -> Any:
            if name in _PLAIN.get(module, ()):
                return super().find_class(module, name)
            if module.partition(".")[0] in packages and not module.endswith("__main__"):
                found = super().find_class(module, name)
                if _is_data_class(found) and found.__module__ == module:
                    return found
            raise pickle.UnpicklingError(f"it holds a {module}.{name}")

    try:
        ended = Opener(io.BytesIO(content)).load()
    except Exception as error:
        ended = error
    if not isinstance(ended, Ended):
        raise ClusterError(
            f"the job's answer cannot be read: {str(ended)[:200]}",
            "Fetch it with the raydlio that submitted it. `ray job logs` shows its summary.",
        )
    return ended


def _is_data_class(found: Any) -> bool:
    kinds = (BaseException, tuple, enum.Enum)
    return isinstance(found, type) and (dataclasses.is_dataclass(found) or issubclass(found, kinds))


def _parquet(table: Any) -> bytes:
    import_module("pyarrow.parquet").write_table(table, sink := io.BytesIO(), compression="zstd")
    return sink.getvalue()


def _table(content: bytes) -> Any:
    return import_module("pyarrow.parquet").ParquetFile(io.BytesIO(content)).read()
