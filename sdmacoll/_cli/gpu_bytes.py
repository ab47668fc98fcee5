"""The commands' GPU arrays, which need no CuPy."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._api.arrays import ArraySpec
from .._api.comm import Comm
from .._api.windows import open_window
from .._core.rma.window import Window
from .._gpu.context import this_gpu

# Freeing would wait for kernels that wait for peers, so ordinary memory is reused instead.
_spare: defaultdict[int, list[int]] = defaultdict(list)


class GpuBytes:
    dtype = np.dtype(np.uint8)

    def __init__(self, address: int, nbytes: int, owner: object = None) -> None:
        self.address, self.nbytes, self.shape, self._owner = address, nbytes, (nbytes,), owner
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (address, False),
        }

    def __len__(self) -> int:
        return self.nbytes

    def get(self, out: NDArray[Any] | None = None) -> NDArray[Any]:
        out = np.empty(self.nbytes, np.uint8) if out is None else out
        this_gpu().device.copy(out.ctypes.data, self.address, min(out.nbytes, self.nbytes))
        return out

    def set(self, data: NDArray[Any]) -> None:
        this_gpu().device.copy(self.address, data.ctypes.data, min(data.nbytes, self.nbytes))


def ordinary(nbytes: int, dtype: type = np.uint8) -> GpuBytes:
    """Cached memory, such as CuPy and torch allocate."""
    gpu, room = this_gpu(), 1 << max(nbytes - 1, 1).bit_length()
    with gpu.current():
        address = _spare[room].pop() if _spare[room] else gpu.runtime.allocate(room)
    array = GpuBytes(address, nbytes)
    weakref.finalize(array, _spare[room].append, address)
    return array


def shared(nbytes: int, dtype: type = np.uint8) -> GpuBytes:
    """The memory of `sdmacoll.empty(device="gpu")`."""
    block = this_gpu().allocate_shared(nbytes)
    return GpuBytes(block.address, nbytes, block)


def window(comm: Comm, nbytes: int) -> Window:
    """Collective: `comm.window(nbytes, "uint8", device="gpu")`."""
    return open_window(
        comm,
        comm._connected(),
        ArraySpec((nbytes,), GpuBytes.dtype, on_gpu=True),
        1,
        comm._options.timeout,
        comm._transfers,
        lambda block, shape, dtype: GpuBytes(block.address, nbytes, block),
    )


def readable(array: NDArray[Any] | GpuBytes) -> NDArray[Any]:
    return array.get() if isinstance(array, GpuBytes) else array


@contextmanager
def writable(array: NDArray[Any] | GpuBytes) -> Iterator[NDArray[Any]]:
    host = readable(array)
    yield host
    if isinstance(array, GpuBytes):
        array.set(host)
