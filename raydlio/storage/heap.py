"""Makes glibc reuse large buffers: those that objects arrive in, and those that datagen fills.

By default it hands most of them back to the kernel once they are freed. Faulting the next ones in
and zeroing them then can take a third of a rank's CPU.
"""

from __future__ import annotations

import ctypes
import os

from raydlio.units import MIB

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_LARGEST_REUSED_BYTES = 32 * MIB  # glibc's own limit.
_KEPT_FREE_BYTES = 64 * MIB  # For each arena. The most that glibc chooses by itself.
_USERS_SETTINGS = ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_")


def reuse_large_buffers() -> None:
    """Does nothing with another C library, or if the user has tuned malloc."""
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    is_tuned = "glibc.malloc." in tunables or any(map(os.environ.get, _USERS_SETTINGS))
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not is_tuned and mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES):
        mallopt(_M_TRIM_THRESHOLD, _KEPT_FREE_BYTES)
        mallopt(_M_TOP_PAD, _KEPT_FREE_BYTES)  # Or a thread's heap is unmapped once it is empty.
