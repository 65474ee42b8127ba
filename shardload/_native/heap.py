"""The C library's heap."""

import ctypes

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it


def release_free_pages() -> None:
    """glibc keeps freed blocks of up to 32 MiB for as long as a live one lies above them."""
    if _trim:
        _trim(ctypes.c_size_t(0))
