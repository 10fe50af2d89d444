"""Memory for a KV cache on the CPU."""

import math
import mmap
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike


class LazyArray:
    """Zeros that take memory only where they are written, and can give a slot's share back."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> None:
        size = np.dtype(dtype).itemsize * math.prod(shape)
        self._map = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        if hasattr(mmap, "MADV_NOHUGEPAGE") and Path("/sys/kernel/mm/transparent_hugepage").exists():
            self._map.madvise(mmap.MADV_NOHUGEPAGE)  # A huge page would also commit the unused end of each head.
        self.array = np.frombuffer(self._map, dtype).reshape(shape)

    def release(self, slot: int) -> None:
        size, page = self.array[0].nbytes, mmap.PAGESIZE
        start, end = -(-slot * size // page) * page, (slot + 1) * size // page * page
        if hasattr(mmap, "MADV_DONTNEED") and end > start:
            self._map.madvise(mmap.MADV_DONTNEED, start, end - start)
