"""GPU memory in the guise of NumPy arrays, so that one set of checks serves both."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..._base.dlpack import export, view_capsule
from ..._gpu.context import this_gpu
from .gpu_order import Order

GPU_DEVICES = (2, 10, 13)  # DLPack's CUDA, ROCm and CUDA managed memory
_UNORDERED = -1
_CUDA_DEFAULT_STREAM = 1


class GpuView(np.ndarray[Any, Any]):
    """Only its description may be read: the host cannot touch its elements."""

    exporter: Any = None  # the array that it describes

    def __repr__(self) -> str:
        return f"<GPU memory: {self.shape} of {self.dtype}>"

    __str__ = __repr__


def view_on_gpu(memory: Any, role: str, order: Order) -> GpuView:
    """Also makes the order's stream wait for the work that the array's library has started."""
    if not hasattr(memory, "__dlpack__"):
        return _from_interface(memory, order)
    gpu = this_gpu(memory.__dlpack_device__()[1], role)
    if _is_beyond_dlpack(memory):
        view = _from_interface(memory, order)
        view.exporter = memory
        return view
    stream = order.stream or (_CUDA_DEFAULT_STREAM if gpu.runtime.vendor == "nvidia" else 0)
    if order.is_capturing():  # it cannot wait for work outside the capture
        stream = _UNORDERED
    with gpu.current():
        view = view_capsule(export(memory, stream=stream)).view(GpuView)
    view.exporter = memory
    return view


def widened(view: GpuView, role: str, order: Order) -> GpuView:
    """The same view, whose base is the whole array, as that of a NumPy view would be."""
    base = getattr(view.exporter, "base", getattr(view.exporter, "_base", None))  # CuPy, torch
    if not hasattr(base, "__dlpack__") or not (whole := view_on_gpu(base, role, order)).flags.forc:
        return view
    offset = view.ctypes.data - whole.ctypes.data
    if not 0 <= offset <= whole.nbytes - view.nbytes:
        return view
    return GpuView(view.nbytes, np.uint8, whole, offset)


def private_view(shape: Sequence[int], dtype: np.dtype[Any]) -> GpuView:
    """Fresh memory, which peers can map. Keep it until the GPU is done with it."""
    block = this_gpu().allocate(math.prod(shape) * dtype.itemsize)
    interface = {"version": 3, "shape": tuple(shape), "data": (block.address, False)}
    return _view(block, interface | {"typestr": f"|V{dtype.itemsize}"}).view(dtype, GpuView)


def _is_beyond_dlpack(memory: Any) -> bool:
    """CuPy refuses to export records, and rounds the strides of their fields to whole items."""
    dtype = getattr(memory, "dtype", None)
    if not isinstance(dtype, np.dtype) or not hasattr(type(memory), "__cuda_array_interface__"):
        return False
    strides = getattr(memory, "strides", None) or ()
    return dtype.type is np.void or any(stride % dtype.itemsize for stride in strides)


def _view(owner: Any, interface: dict[str, Any]) -> GpuView:
    return np.asarray(SimpleNamespace(owner=owner, __array_interface__=interface)).view(GpuView)


def _from_interface(memory: Any, order: Order) -> GpuView:
    interface, gpu = dict(memory.__cuda_array_interface__), this_gpu()
    producer = interface.pop("stream", None) or 0
    if producer != order.stream and not order.is_capturing():
        event = gpu.take_event()
        with gpu.current():
            gpu.runtime.event_record(event, 0 if producer == _CUDA_DEFAULT_STREAM else producer)
            gpu.runtime.stream_wait_event(order.stream, event)
        gpu.spare_events.append(event)
    if 0 in interface["shape"]:
        return np.empty(interface["shape"], interface["typestr"]).view(GpuView)
    return _view(memory, interface | {"version": 3})
