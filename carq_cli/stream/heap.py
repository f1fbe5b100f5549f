"""Returns the heap's free pages to the operating system."""

import ctypes
import sys


def trim_heap() -> None:
    """Release the free pages between allocations. Only glibc keeps them, as the heap fragments."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
