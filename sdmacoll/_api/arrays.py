"""Arrays that peers can map."""

import math
import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._memory import numpy_hook, pool
from . import cupy_arrays

Shape = SupportsIndex | Iterable[SupportsIndex]


@dataclass(frozen=True)
class ArraySpec:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    on_gpu: bool

    @classmethod
    def checked(cls, shape: Shape, dtype: DTypeLike, device: str) -> "ArraySpec":
        if device not in ("cpu", "gpu"):
            raise ValueError(f"device must be 'cpu' or 'gpu', not {device!r}")
        try:
            lengths = tuple(map(operator.index, np.atleast_1d(np.array(shape, object))))
        except TypeError:
            raise TypeError(f"shape must be an integer or integers, not {shape!r}") from None
        if any(length < 0 for length in lengths):
            raise ValueError(f"shape {shape!r} has a negative length")
        item = np.dtype(dtype)
        if item.hasobject or not item.itemsize:
            raise TypeError(f"dtype {item} cannot be shared; use one with items of a fixed size")
        if device == "gpu":
            cupy_arrays.require_cupy()
        return cls(lengths + item.shape, item.base, device == "gpu")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def over(self, memory: NDArray[np.uint8]) -> NDArray[Any]:
        return np.ndarray(self.shape, self.dtype, memory)


def empty(shape: Shape, dtype: DTypeLike = float, *, device: str = "cpu") -> Any:
    """Like `numpy.empty`, in memory that peers can map, so collectives write it directly.

    This is a local call. The array is freed like any other. With `device="gpu"` it is a CuPy
    array, in uncached memory.
    """
    spec = ArraySpec.checked(shape, dtype, device)
    if spec.on_gpu:
        return cupy_arrays.allocate(spec.shape, spec.dtype, zeroed=False)
    return spec.over(np.asarray(pool.allocate(spec.nbytes)))


def zeros(shape: Shape, dtype: DTypeLike = float, *, device: str = "cpu") -> Any:
    """Like `empty`, filled with zeros."""
    spec = ArraySpec.checked(shape, dtype, device)
    if spec.on_gpu:
        return cupy_arrays.allocate(spec.shape, spec.dtype, zeroed=True)
    return spec.over(np.asarray(pool.allocate(spec.nbytes, zeroed=True)))


@contextmanager
def shared_arrays() -> Iterator[None]:
    """Inside the block, NumPy puts its arrays of 4 KiB or more in memory that peers can map.

    This is a local call, for the current thread or asyncio task. The arrays outlive the block.
    Where shared memory cannot be had, they are ordinary ones.
    """
    previous = numpy_hook.install()
    try:
        yield
    finally:
        numpy_hook.restore(previous)
