"""Reads where the tensors lie from a user's `.metadata`, without running any of its code.

The file is a pickle. Every class or function that it names stands for `_Inert` here, so nothing
is imported, and nothing of its choosing is called.
"""

from __future__ import annotations

import io
import pickle
from typing import Any, NamedTuple, Self


class Piece(NamedTuple):
    file: str
    offset: int
    length: int


class _Inert:
    """Keeps what it is given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """As an `OrderedDict` among the planner's data is filled."""

    def append(self, value: Any) -> None:
        """As a list's subclass is."""


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Inert]:
        return type("Inert", (_Inert,), {})  # A pickle can set a class's attributes.


def read_index(content: bytes) -> list[list[Piece]] | None:
    """Each tensor's pieces, in the state dict's order. None if this is not DCP's metadata."""
    try:
        metadata = _InertUnpickler(io.BytesIO(content)).load().state
        found: dict[str, list[tuple[tuple[int, ...], Piece]]]
        found = {name: [] for name in dict.keys(metadata["state_dict_metadata"])}
        for index, stored in dict.items(metadata["storage_data"]):
            corner, place = index.state.get("offset"), stored.state
            piece = Piece(place["relative_path"], place["offset"], place["length"])
            if tuple(map(type, piece)) != (str, int, int):
                return None
            at = tuple(map(int, corner.arguments[0])) if corner else ()
            found[index.state["fqn"]].append((at, piece))
    except Exception:  # Unpickling other bytes may raise anything.
        return None
    return [[piece for _, piece in sorted(pieces)] for pieces in found.values() if pieces]
