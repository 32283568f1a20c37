"""One rank's part in a bulk transfer, such as saving a checkpoint or loading a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import pyarrow as pa

Operation = Literal["save", "load"]


@dataclass(frozen=True, kw_only=True)
class RankTransfer:
    """One rank's part in one save or load."""

    rank: int
    operation: Operation
    name: str
    started_unix_s: float
    own_s: float
    """From the barrier until this rank had finished."""
    duration_s: float
    """Until every rank had finished. For a save in the background, the same as `own_s`."""
    bytes: int
    retries: int = 0
    client_s: float = 0.0
    """The part of `own_s` spent waiting for bytes to be generated, or checking them."""
    bytes_from_storage: int | None = None
    """Of a load, by the kernel's counter. None where the filesystem does not tell."""
    cpu_s: float = 0.0
    """The CPU time of the rank's process."""


def transfers_table(records: Sequence[RankTransfer]) -> pa.Table:
    import pyarrow as pa

    types = {"int": pa.int64(), "int | None": pa.int64(), "float": pa.float64()}
    schema = pa.schema((f.name, types.get(str(f.type), pa.string())) for f in fields(RankTransfer))
    return pa.Table.from_pylist([vars(record) for record in records], schema)
