"""What Python's own C API does to an object, and Python itself does not."""

import ctypes

import torch

_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, which the caller must keep alive.

    Not `tensor.numpy()`, which would make the storage unresizable for good.
    """
    return _from_memory(tensor.data_ptr(), tensor.nbytes, _WRITABLE)


def keep_forever(value: object) -> None:
    """It is then not finalized, even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
