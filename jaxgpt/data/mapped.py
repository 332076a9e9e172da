"""Files as arrays in memory, for a blend that has thousands of them."""

import ctypes
import errno
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from jaxgpt.errors import UserError

_MAPPED_FROM_BYTES = 1 << 16  # a process has only some 65,000 mappings

# Python's own mmap holds a file descriptor for each mapping, until 3.13.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _Mapping:
    """Read-only pages, which last as long as any array that views them."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, True)}
        weakref.finalize(self, _libc.munmap, address, size).atexit = False  # a loader's thread may still be reading


def map_bytes(path: Path) -> np.ndarray:
    """A file's bytes, with no file left open."""
    with path.open("rb") as file:
        if (size := os.fstat(file.fileno()).st_size) < _MAPPED_FROM_BYTES:
            return np.frombuffer(file.read(), np.uint8)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address != -1:
        return np.asarray(_Mapping(address, size))
    if (code := ctypes.get_errno()) == errno.ENOMEM:
        raise UserError(
            f"{path} ({size / 2**30:,.1f} GiB) can't be mapped into memory. Raise `ulimit -v`, or for a blend of "
            "many thousands of datasets, the system's vm.max_map_count."
        )
    raise OSError(code, os.strerror(code), str(path))


def release_pages(content: np.ndarray) -> None:
    """After a pass over all of what `map_bytes` gave, stop counting its pages as this process's. It stays readable."""
    if isinstance(content.base, _Mapping):
        _libc.madvise(content.ctypes.data, content.nbytes, mmap.MADV_DONTNEED)
