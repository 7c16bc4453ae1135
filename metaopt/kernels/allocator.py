"""Keeps the C allocator from handing big tensors back to the system."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_INT = 2**31 - 1
_LARGEST_KEPT = 2**27  # Small blocks would settle in the room of a larger one, and the next would need new room.


def keep_large_blocks() -> None:
    """Reuse freed blocks for the rest of the process. Does nothing without glibc.

    By default glibc unmaps a large block when it is freed, so every feature map pays for its page faults anew.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT)
        mallopt(_M_TRIM_THRESHOLD, _LARGEST_INT)
