"""Private copies of GPU buffers: packed, or on the other side of the bus.

Copies in are put on the order's stream at once. Copies out are returned, for after the transfer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._gpu.context import this_gpu
from ..._gpu.copies import GpuCopy
from .byte_messages import Bytes
from .datatypes import Element, check_bounds
from .flatten import flatten
from .gpu_order import Order
from .gpu_views import GpuView, private_view, widened

Axes = list[tuple[int, int]]  # (length, stride in bytes), the slowest first
Piece = tuple[int, int, Axes]  # an offset in the packed copy, an address in the view, its axes

_BYTE = np.dtype(np.uint8)
_MOST_AXES = 64


def pack_view(
    view: GpuView, order: Order, reads: bool, writes: bool
) -> tuple[GpuView, list[GpuCopy]]:
    packed = private_view(view.shape, view.dtype, order)
    axes = [*zip(view.shape, view.strides, strict=True), (view.itemsize, 1)]
    return packed, _pack(packed, view, [(0, view.ctypes.data, axes)], order, reads, writes)


def pack_elements(
    view: GpuView,
    role: str,
    blocks: list[tuple[Element, int, int]],
    order: Order,
    reads: bool,
    writes: bool,
) -> tuple[GpuView, list[GpuCopy]]:
    """Each of `blocks` has an element, an offset in bytes and a count."""
    view, pieces, position = widened(view, role, order), [], 0
    for element, offset, count in blocks:
        if count and element.size:
            start, axes = _shape_of(element, role)
            check_bounds(view, role, element, offset, count)
            address = view.ctypes.data + offset + start
            pieces.append((position, address, [(count, element.extent), *axes]))
            position += count * element.size
    packed = private_view([position], _BYTE, order)
    return packed, _pack(packed, view, pieces, order, reads, writes)


def duplicate(owner: Any, address: int, nbytes: int, order: Order) -> GpuView:
    copy = private_view([nbytes], _BYTE, order)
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
    copy, order.is_foreign = private_view([data.nbytes], _BYTE), True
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
    if order.is_foreign or not order.orders_memory():
        with gpu.current():
            gpu.hold(order.stream, owners)
    return copies(packs=False) if writes else []


def _shape_of(element: Element, role: str) -> tuple[int, Axes]:
    """The offset of its first byte, and the axes that lead from there to the others."""
    axes, runs = flatten(element.datatype, _MOST_AXES)
    if len(runs) > 1:
        raise TypeError(
            f"{role} is in GPU memory, where a datatype must be made of contiguous, vector, "
            f"subarray and resized ones, but it has {len(runs)} irregular blocks. Gather the "
            "elements into an array first"
        )
    start, nbytes = runs[0].tolist()
    return start, [*reversed(axes), (nbytes, 1)]
