"""Private copies of GPU buffers: packed, or on the other side of the bus.

Copies in are put on the order's stream at once. Copies out are returned, for after the transfer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..._gpu.context import this_gpu
from ..._gpu.copies import GpuCopy
from ..datatypes import Bytes, Element, check_bounds
from .order import Order
from .views import GpuView, private_view, widened

Axes = list[tuple[int, int]]  # (length, stride in bytes), the slowest first
Piece = tuple[int, int, Axes]  # an offset in the packed copy, an address in the view, its axes

_BYTE = np.dtype(np.uint8)


def pack_view(
    view: GpuView, order: Order, reads: bool, writes: bool
) -> tuple[GpuView, list[GpuCopy]]:
    packed = private_view(view.shape, view.dtype)
    axes = [*zip(view.shape, view.strides, strict=True), (view.itemsize, 1)]
    return packed, _pack(packed, view, [(0, view.ctypes.data, axes)], order, reads, writes)


def pack_elements(
    view: GpuView,
    role: str,
    element: Element,
    blocks: list[tuple[int, int]],
    order: Order,
    reads: bool,
    writes: bool,
) -> tuple[GpuView, list[GpuCopy]]:
    """`blocks` are (displacement, count) pairs."""
    start, axes = _shape_of(element.datatype, role)
    view, pieces, position = widened(view, role, order), [], 0
    for displacement, count in blocks:
        if count and element.size:
            check_bounds(view, role, element, displacement, count)
            address = view.ctypes.data + displacement * element.extent + start
            pieces.append((position, address, [(count, element.extent), *axes]))
            position += count * element.size
    packed = private_view([position], _BYTE)
    return packed, _pack(packed, view, pieces, order, reads, writes)


def duplicate(owner: Any, address: int, nbytes: int, order: Order) -> GpuView:
    copy = private_view([nbytes], _BYTE)
    _pack(copy, owner, [(0, address, [(nbytes, 1)])], order, reads=True, writes=False)
    return copy


def to_host(
    owner: Any, address: int, nbytes: int, order: Order, reads: bool
) -> tuple[Bytes, Callable[[], None]]:
    """A host copy, and the function that copies it back."""
    order.finish("its GPU arrays pass through host memory here")
    device, copy = this_gpu().device, np.empty(nbytes, np.uint8)
    if reads:
        device.copy(copy.ctypes.data, address, nbytes)
    return copy, partial(_copy_now, address, copy.ctypes.data, nbytes, (owner, copy))


def to_gpu(data: NDArray[Any], order: Order, reads: bool) -> tuple[GpuView, Callable[[], None]]:
    """A GPU copy of host bytes, and the function that copies it back."""
    if data.nbytes:
        order.refuse_capture("it has a host array, which a replay would not read again")
    copy = private_view([data.nbytes], _BYTE)
    if reads:
        this_gpu().device.copy(copy.ctypes.data, data.ctypes.data, data.nbytes)
    return copy, partial(_copy_now, data.ctypes.data, copy.ctypes.data, data.nbytes, (data, copy))


def _copy_now(target: int, source: int, nbytes: int, owners: object) -> None:
    this_gpu().device.copy(target, source, nbytes)


def _pack(
    packed: GpuView, view: Any, pieces: list[Piece], order: Order, reads: bool, writes: bool
) -> list[GpuCopy]:
    gpu, owners = this_gpu(), (packed, view)

    def copies(packs: bool) -> list[GpuCopy]:
        start = packed.ctypes.data
        return [GpuCopy(gpu, start + at, there, axes, packs, owners) for at, there, axes in pieces]

    if reads:
        for copy in copies(packs=True):
            copy.enqueue(order.stream)
    with gpu.current():
        gpu.hold(order.stream, owners)
    return copies(packs=False) if writes else []


def _shape_of(datatype: MPI.Datatype, role: str) -> tuple[int, Axes]:
    """The offset of a datatype's first byte, and the axes that lead from there to the others."""
    if datatype.is_predefined and datatype.size == datatype.extent:
        return 0, [(datatype.size, 1)]
    inner, kind, facts = datatype.decode()
    try:
        if kind not in ("DUP", "RESIZED", "CONTIGUOUS", "VECTOR", "HVECTOR", "SUBARRAY"):
            raise TypeError(
                f"{role} is in GPU memory, where a datatype must be made of contiguous, vector, "
                f"subarray and resized ones, but it has {datatype.name or kind.lower()}. Gather "
                "the elements into an array first"
            )
        start, axes = _shape_of(inner, role)
        step = inner.extent
        if kind == "CONTIGUOUS":
            axes = [(facts["count"], step), *axes]
        elif kind in ("VECTOR", "HVECTOR"):
            stride = facts["stride"] * (step if kind == "VECTOR" else 1)
            axes = [(facts["count"], stride), (facts["blocklength"], step), *axes]
        elif kind == "SUBARRAY":
            dimensions = list(zip(facts["sizes"], facts["subsizes"], facts["starts"], strict=True))
            for size, length, first in dimensions[:: -1 if facts["order"] == MPI.ORDER_C else 1]:
                start, axes, step = start + first * step, [(length, step), *axes], step * size
        return start, axes
    finally:
        if inner is not datatype and isinstance(inner, MPI.Datatype):
            inner.free()
