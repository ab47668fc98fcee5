"""MPI datatypes: which are plain runs of bytes, and packing for the rest."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from .._base.errors import MpiValueError

Bytes = NDArray[np.uint8]

LARGEST_COUNT = 1 << 30  # MPI 3 counts in ints
_loopback_lock = threading.Lock()


@dataclass(frozen=True)
class Element:
    datatype: MPI.Datatype
    size: int
    extent: int
    is_dense: bool  # n of them are n * size bytes, in memory order


def element_of(datatype: MPI.Datatype | str) -> Element:
    if isinstance(datatype, str):
        datatype = MPI.Datatype.fromcode(datatype)
    if not isinstance(datatype, MPI.Datatype):
        raise TypeError(f"expected an MPI.Datatype or a type code, not {datatype!r}")
    if not datatype or not datatype.handle:  # Open MPI 4 gives 0 for those that it lacks
        raise MpiValueError(
            MPI.ERR_TYPE, "the datatype is MPI.DATATYPE_NULL; it was freed, or this MPI lacks it"
        )
    return Element(datatype, datatype.size, datatype.extent, _is_dense(datatype))


def _is_dense(datatype: MPI.Datatype) -> bool:
    if not 0 < datatype.size == datatype.extent:
        return False
    if datatype.is_predefined:
        return True
    # Other combiners can reorder the bytes even when they leave no gap.
    if datatype.combiner not in (MPI.COMBINER_CONTIGUOUS, MPI.COMBINER_DUP):
        return False
    inner = datatype.decode()[0]
    try:
        return _is_dense(inner)
    finally:
        inner.free()


def basic_type(datatype: MPI.Datatype) -> MPI.Datatype | None:
    """The one predefined datatype that it is made of, if there is just one."""
    if datatype.is_predefined:
        return datatype
    parts = datatype.Get_contents()[-1]
    try:
        basics = [basic_type(part) for part in parts]
    finally:
        for part in parts:
            if not part.is_predefined:
                part.Free()
    return basics[0] if basics and all(basic == basics[0] for basic in basics) else None


# Of mpi4py's constants. Asking MPI about them must wait until it is running.
PREDEFINED = frozenset(id(it) for it in vars(MPI).values() if isinstance(it, MPI.Datatype))


def is_pointer(memory: Any) -> bool:
    """Whether it is MPI.buffer.fromaddress(address, 0), which has no bounds to check."""
    return (
        isinstance(memory, MPI.buffer)
        and memory.obj is None
        and not memory.nbytes
        and bool(memory.address)
    )


def check_bounds(
    array: NDArray[Any], role: str, element: Element, displacement: int, count: int
) -> None:
    lower, length = element.datatype.Get_true_extent()
    starts = [element.extent * index for index in (displacement, displacement + count - 1)]
    first, end = min(starts) + lower, max(starts) + lower + length
    # A view may serve just to say where in its array the datatype starts.
    whole = array.base
    if not (isinstance(whole, np.ndarray) and whole.flags.forc):
        whole = array
    start = array.ctypes.data - whole.ctypes.data
    if start + first < 0 or start + end > whole.nbytes:
        raise ValueError(
            f"{role} has {array.nbytes} bytes, but count {count} of its datatype at "
            f"displacement {displacement} spans bytes {first} to {end}"
        )


class Packing:
    """A packed copy of the (displacement, count) `blocks` in `array`, a view of `memory`."""

    def __init__(
        self,
        role: str,
        memory: Any,
        array: NDArray[Any],
        element: Element,
        blocks: list[tuple[int, int]],
    ) -> None:
        self._array = array  # keeps the memory alive
        self._element = element
        self._release: Callable[[], object] | None = None
        self._blocks = [block for block in blocks if block[1] and element.size]
        if memory is MPI.BOTTOM:
            self._base = 0  # the datatype has absolute addresses
        elif is_pointer(memory):
            self._base = memory.address
        else:
            self._base = array.ctypes.data
            for displacement, count in self._blocks:
                check_bounds(array, role, element, displacement, count)
        self.packed = np.empty(element.size * sum(count for _, count in self._blocks), np.uint8)

    def outlive_datatype(self) -> None:
        """A program may free a datatype while a nonblocking call still has to unpack by it."""
        if not self._element.datatype.is_predefined:
            self._element = replace(self._element, datatype=self._element.datatype.Dup())
            self._release = weakref.finalize(self, _free, self._element.datatype)

    def pack(self) -> None:
        for typed, packed in self._pairs():
            _local_copy(typed, packed)

    def unpack(self) -> None:
        for typed, packed in self._pairs():
            _local_copy(packed, typed)
        self._blocks = []
        if self._release:
            self._release()  # now, since Ctrl-C is lost if it comes in a finalizer

    def _pairs(self) -> Iterator[tuple[list[Any], list[Any]]]:
        position = 0
        for displacement, count in self._blocks:
            start = MPI.buffer.fromaddress(self._base + displacement * self._element.extent, 0)
            nbytes = count * self._element.size
            with byte_message(self.packed[position : position + nbytes], MPI.PACKED) as packed:
                yield [start, count, self._element.datatype], packed
            position += nbytes


def _free(datatype: MPI.Datatype) -> None:
    if not MPI.Is_finalized():
        datatype.Free()


@functools.cache
def _loopback() -> MPI.Intracomm:
    return MPI.COMM_SELF.Dup()


def _local_copy(source: list[Any], target: list[Any]) -> None:
    # Unlike Datatype.Pack, this takes a count, and so types whose extent is not their span.
    with _loopback_lock:
        _loopback().Sendrecv(source, 0, recvbuf=target, source=0)


@contextmanager
def byte_message(memory: Any, byte: MPI.Datatype = MPI.BYTE) -> Iterator[list[Any]]:
    """An mpi4py message for all of `memory`, even if its length does not fit an int."""
    if memory.nbytes <= LARGEST_COUNT:
        yield [memory, memory.nbytes, byte]
        return
    with ExitStack() as stack:
        yield [memory, 1, run_of_bytes(stack, memory.nbytes, 0, byte)]


def run_of_bytes(
    stack: ExitStack, nbytes: int, offset: int, byte: MPI.Datatype = MPI.BYTE
) -> MPI.Datatype:
    """A datatype for any number of bytes at any offset. It lasts as long as `stack`."""
    runs, rest = divmod(nbytes, LARGEST_COUNT)
    run = byte.Create_contiguous(LARGEST_COUNT)
    stack.callback(run.Free)
    places = [offset, offset + runs * LARGEST_COUNT]
    whole = MPI.Datatype.Create_struct([runs, rest], places, [run, byte])
    stack.callback(whole.Commit().Free)
    return whole
