"""The few types and constants of libpmix's ABI that a server needs. They hold from version 3 on."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_bool,
    c_char,
    c_char_p,
    c_int,
    c_size_t,
    c_uint16,
    c_uint32,
    c_void_p,
)
from typing import Any

SUCCESS, DONE_AT_ONCE, NOT_FOUND = 0, -157, -46
FIRST_SPECIAL_RANK = 2**32 - 51  # From here on, a rank stands for several, as the wildcard does.

# Each type's number, and its member of the union.
BOOL, STRING, UINT16, UINT32 = (1, "flag"), (3, "string"), (13, "uint16"), (14, "uint32")
RANK, ARRAY = (40, "uint32"), (39, "pointer")
_INFO = 24

Entry = tuple[str, tuple[int, str], Any]
"""A key, a type and a value. The value of an ARRAY is a list of entries."""


class Proc(ctypes.Structure):
    _fields_ = (("nspace", c_char * 256), ("rank", c_uint32))


class _Data(ctypes.Union):
    _fields_ = (
        ("flag", c_bool),
        ("string", c_char_p),
        ("uint16", c_uint16),
        ("uint32", c_uint32),
        ("pointer", c_void_p),
        ("widest", c_void_p * 3),
    )


class _Value(ctypes.Structure):
    _fields_ = (("type", c_uint16), ("data", _Data))


class _Info(ctypes.Structure):
    _fields_ = (("key", c_char * 512), ("flags", c_uint32), ("value", _Value))


class _Array(ctypes.Structure):
    _fields_ = (("type", c_uint16), ("size", c_size_t), ("array", c_void_p))


Release = CFUNCTYPE(None, c_void_p)
GiveKeys = CFUNCTYPE(None, c_int, c_char_p, c_size_t, c_void_p, Release, c_void_p)
TakeKeys = CFUNCTYPE(None, c_int, c_void_p, c_size_t, c_void_p)
OnClient = CFUNCTYPE(c_int, POINTER(Proc), c_void_p, c_void_p, c_void_p)
OnAbort = CFUNCTYPE(
    c_int, POINTER(Proc), c_void_p, c_int, c_char_p, c_void_p, c_size_t, c_void_p, c_void_p
)
OnFence = CFUNCTYPE(
    c_int, POINTER(Proc), c_size_t, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p
)
OnLog = CFUNCTYPE(
    None, POINTER(Proc), POINTER(_Info), c_size_t, c_void_p, c_size_t, c_void_p, c_void_p
)
Done = CFUNCTYPE(None, c_int, c_void_p)
OnLookup = CFUNCTYPE(c_int, POINTER(Proc), c_void_p, c_size_t, c_void_p, c_void_p)


class Callbacks(ctypes.Structure):
    """The start of pmix_server_module_t. The library refuses the calls that are left null."""

    _fields_ = (
        ("client_connected", OnClient),
        ("client_finalized", OnClient),
        ("abort", OnAbort),
        ("fence_nb", OnFence),
        ("direct_modex", OnLookup),
        ("from_publish_to_tool_connected", c_void_p * 12),
        ("log", OnLog),
        ("later_ones", c_void_p * 64),
    )


class Library:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)  # Its plug-ins need its symbols.
        self._library.PMIx_Error_string.restype = c_char_p
        self._kept: list[object] = []

    def call(self, name: str, *arguments: object) -> None:
        status = getattr(self._library, name)(*arguments)
        if status not in (SUCCESS, DONE_AT_ONCE):
            raise OSError(f"{name} failed: {self._library.PMIx_Error_string(status).decode()}")

    def encoded(self, function: str, text: str) -> bytes | None:
        """A list of hosts or ranks, in the library's own notation."""
        result = c_char_p()
        self.call(function, text.encode(), ctypes.byref(result))
        return result.value

    def infos(self, entries: Sequence[Entry]) -> tuple[ctypes.Array[_Info], c_size_t]:
        """An array of pmix_info_t and its length. It lives as long as this object."""
        infos = (_Info * len(entries))()
        for info, (key, kind, value) in zip(infos, entries, strict=True):
            if kind == ARRAY:
                inner, size = self.infos(value)
                self._kept.append(array := _Array(_INFO, size, ctypes.addressof(inner)))
                value = ctypes.addressof(array)
            elif kind == STRING:
                value = os.fsencode(value)
            info.key, info.value.type = key.encode(), kind[0]
            setattr(info.value.data, kind[1], value)
        self._kept.append(infos)
        return infos, c_size_t(len(entries))
