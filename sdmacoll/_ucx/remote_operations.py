"""The operations of a RemoteMemory and their checks, for its blocking and its awaited form.

UCX checks no bounds, so nothing may reach it that has not passed here.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, SupportsIndex, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

Word = DTypeLike | None
Done = TypeVar("Done")
Old = TypeVar("Old")

# The new value, from the old one, the operand and the expected one. Keys are `abi.ATOMICS`'s.
UPDATES: dict[str, Callable[[int, int, int], int]] = {
    "add": lambda old, value, _: old + value,
    "and": lambda old, value, _: old & value,
    "or": lambda old, value, _: old | value,
    "xor": lambda old, value, _: old ^ value,
    "swap": lambda _, value, __: value,
    "compare_swap": lambda old, value, expected: value if old == expected else old,
}

# By method: its update, and whether it returns the old value.
METHODS = {
    **{f"atomic_{name}": (name, False) for name in ("add", "and", "or", "xor")},
    **{f"atomic_fetch_{name}": (name, True) for name in ("add", "and", "or", "xor")},
    **{f"atomic_{name}": (name, True) for name in ("swap", "compare_swap")},
}


class RangeError(IndexError, ValueError):
    """Also a ValueError, as a window's own range errors are."""


@dataclass(frozen=True)
class Atomic:
    """A checked operation. `start` is in bytes, and the operands are unsigned bit patterns."""

    update: str
    fetches: bool
    start: int
    width: int
    signed: bool
    value: int
    expected: int

    def result(self, old: int) -> int | None:
        """The bit pattern `old` as a number of the operation's type, if it is asked for."""
        if not self.fetches:
            return None
        bits = 8 * self.width
        return old - (1 << bits) if self.signed and old >> (bits - 1) else old


@dataclass(frozen=True)
class Extent:
    """A peer's memory. Offsets count elements of `dtype`; only `address`'s alignment matters."""

    address: int
    nbytes: int
    dtype: np.dtype[Any]

    def span(self, method: str, offset: SupportsIndex, nbytes: int) -> int:
        """The first byte of a transfer."""
        start = _integer(method, "offset", offset) * self.dtype.itemsize
        if start < 0 or start + nbytes > self.nbytes:
            raise RangeError(
                f"{method}: {nbytes} bytes at offset {offset} (byte {start}) do not lie within the "
                f"{self.nbytes} bytes of remote memory; offsets count {self.dtype} elements from 0"
            )
        return start

    def atomic(
        self,
        method: str,
        offset: SupportsIndex,
        value: SupportsIndex,
        expected: SupportsIndex = 0,
        dtype: Word = None,
    ) -> Atomic:
        """`dtype` is the word's type, where that is not the memory's own."""
        word = self.dtype if dtype is None else np.dtype(dtype)
        if word.kind not in "iu" or word.itemsize not in (4, 8) or not word.isnative:
            raise TypeError(
                f"{method} works on int32, uint32, int64 and uint64, not {word}; name one as dtype="
            )
        width = word.itemsize
        start = self.span(method, offset, width)
        if (self.address + start) % width:
            raise ValueError(
                f"{method}: the {word} at offset {offset} is {(self.address + start) % width} "
                f"bytes past a multiple of {width}; choose an aligned offset"
            )
        operands = (_pattern(method, number, width) for number in (value, expected))
        return Atomic(*METHODS[method], start, width, word.kind == "i", *operands)


class AtomicMethods(Generic[Done, Old]):
    """What both forms share. The parameters are what a plain and a fetching call return."""

    _extent: Extent

    @property
    def nbytes(self) -> int:
        return self._extent.nbytes

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._extent.dtype

    def atomic_add(self, offset: int, value: int, *, dtype: Word = None) -> Done:
        return cast(Done, self._atomic("atomic_add", offset, value, 0, dtype))

    def atomic_and(self, offset: int, value: int, *, dtype: Word = None) -> Done:
        return cast(Done, self._atomic("atomic_and", offset, value, 0, dtype))

    def atomic_or(self, offset: int, value: int, *, dtype: Word = None) -> Done:
        return cast(Done, self._atomic("atomic_or", offset, value, 0, dtype))

    def atomic_xor(self, offset: int, value: int, *, dtype: Word = None) -> Done:
        return cast(Done, self._atomic("atomic_xor", offset, value, 0, dtype))

    def atomic_fetch_add(self, offset: int, value: int, *, dtype: Word = None) -> Old:
        return cast(Old, self._atomic("atomic_fetch_add", offset, value, 0, dtype))

    def atomic_fetch_and(self, offset: int, value: int, *, dtype: Word = None) -> Old:
        return cast(Old, self._atomic("atomic_fetch_and", offset, value, 0, dtype))

    def atomic_fetch_or(self, offset: int, value: int, *, dtype: Word = None) -> Old:
        return cast(Old, self._atomic("atomic_fetch_or", offset, value, 0, dtype))

    def atomic_fetch_xor(self, offset: int, value: int, *, dtype: Word = None) -> Old:
        return cast(Old, self._atomic("atomic_fetch_xor", offset, value, 0, dtype))

    def atomic_swap(self, offset: int, value: int, *, dtype: Word = None) -> Old:
        return cast(Old, self._atomic("atomic_swap", offset, value, 0, dtype))

    def atomic_compare_swap(
        self, offset: int, expected: int, desired: int, *, dtype: Word = None
    ) -> Old:
        return cast(Old, self._atomic("atomic_compare_swap", offset, desired, expected, dtype))

    def _atomic(self, method: str, offset: int, value: int, expected: int, word: Word) -> Any:
        raise NotImplementedError


def _integer(method: str, role: str, number: SupportsIndex) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise TypeError(f"{method}: the {role} must be an integer, not {number!r}") from None


def _pattern(method: str, number: SupportsIndex, width: int) -> int:
    value, bits = _integer(method, "operand", number), 8 * width
    if not -(1 << bits - 1) <= value < 1 << bits:
        raise OverflowError(f"{method}: {value} does not fit in {bits} bits")
    return value % (1 << bits)
