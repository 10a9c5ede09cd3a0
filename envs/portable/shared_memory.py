"""Pickles a subprocess's answers, with their large arrays in memory that its parent shares."""

from __future__ import annotations

import mmap
import os
import pickle
import tempfile
from typing import Any

_SMALLEST_BYTES = 2048  # a smaller array is quicker to send with the rest


class SharedMemory:
    """A file without a name, so no crash leaves it behind. It holds one answer at a time."""

    def __init__(self, descriptor: int | None = None) -> None:
        """The child passes the `descriptor` that it has inherited."""
        self.descriptor = _anonymous_file() if descriptor is None else descriptor
        self._file = os.fdopen(self.descriptor, "r+b", buffering=0)
        self._map: mmap.mmap | None = None

    def dumps(self, answer: Any) -> bytes:
        large: list[memoryview] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if (view := buffer.raw()).nbytes >= _SMALLEST_BYTES:
                large.append(view)
            return view.nbytes < _SMALLEST_BYTES

        rest = pickle.dumps(answer, 5, buffer_callback=is_small)
        if sizes := [view.nbytes for view in large]:
            if sum(sizes) > os.fstat(self.descriptor).st_size:
                os.ftruncate(self.descriptor, sum(sizes))
            memory = self._rewound(sum(sizes))
            for view in large:
                memory.write(view)
        return pickle.dumps((rest, sizes))

    def loads(self, message: bytes) -> Any:
        """The arrays are copies, since the next answer overwrites the memory."""
        rest, sizes = pickle.loads(message)
        buffers, start = [], 0
        if sizes:
            with memoryview(self._rewound(sum(sizes))) as memory:
                for size in sizes:
                    buffers.append(bytearray(memory[start : start + size]))
                    start += size
        return pickle.loads(rest, buffers=buffers)

    def close(self) -> None:
        self._map = None
        self._file.close()

    def _rewound(self, size: int) -> mmap.mmap:
        if self._map is None or len(self._map) < size:
            self._map = mmap.mmap(self.descriptor, 0)
        self._map.seek(0)
        return self._map


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):  # unlike /dev/shm, this is not small in a container
        return os.memfd_create("rollyard")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
