"""Arrays that peers can map."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._memory import pool

Shape = SupportsIndex | Iterable[SupportsIndex]


@dataclass(frozen=True)
class ArraySpec:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def checked(cls, shape: Shape, dtype: DTypeLike, device: str) -> "ArraySpec":
        if device != "cpu":
            raise ValueError(f"device must be 'cpu', not {device!r}: GPU memory is not supported")
        try:
            lengths = tuple(map(operator.index, np.atleast_1d(np.array(shape, object))))
        except TypeError:
            raise TypeError(f"shape must be an integer or integers, not {shape!r}") from None
        if any(length < 0 for length in lengths):
            raise ValueError(f"shape {shape!r} has a negative length")
        item = np.dtype(dtype)
        if item.hasobject or not item.itemsize:
            raise TypeError(f"dtype {item} cannot be shared; use one with items of a fixed size")
        return cls(lengths + item.shape, item.base)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def over(self, memory: NDArray[np.uint8]) -> NDArray[Any]:
        return np.ndarray(self.shape, self.dtype, memory)


def empty(shape: Shape, dtype: DTypeLike = float, *, device: str = "cpu") -> NDArray[Any]:
    """Like `numpy.empty`, in memory that peers can map, so collectives write it directly.

    This is a local call. The array is freed like any other.
    """
    spec = ArraySpec.checked(shape, dtype, device)
    return spec.over(np.asarray(pool.allocate(spec.nbytes)))


def zeros(shape: Shape, dtype: DTypeLike = float, *, device: str = "cpu") -> NDArray[Any]:
    """Like `empty`, filled with zeros."""
    spec = ArraySpec.checked(shape, dtype, device)
    block = pool.allocate(spec.nbytes)
    memory = np.asarray(block)
    if not block.is_zero:
        memory[: spec.nbytes] = 0
    return spec.over(memory)
