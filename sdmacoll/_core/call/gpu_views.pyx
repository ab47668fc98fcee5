"""GPU memory in the guise of NumPy arrays, so that one set of checks serves both.

CuPy's and torch's arrays are read by their attributes. That is several times faster than DLPack,
and it tells which stream their library reuses memory on.
"""

cimport numpy as cnp
from cpython.ref cimport Py_INCREF, PyObject

from ..._base.native cimport u64
from .gpu_order cimport Order

import math
import sys
from types import SimpleNamespace

import numpy as np

from ..._base.dlpack import export, view_capsule
from ..._gpu.context import this_gpu

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    cnp.ndarray new_array "PyArray_NewFromDescr"(
        type subtype, cnp.dtype stolen, int ndim, cnp.npy_intp* shape, cnp.npy_intp* strides,
        void* data, int flags, PyObject* parent)

GPU_DEVICES = (2, 10, 13)  # DLPack's CUDA, ROCm and CUDA managed memory

cdef enum:
    UNORDERED = -1
    LEGACY_STREAM = 1  # DLPack's name for CUDA's null stream
    PER_THREAD_STREAM = 2
    MOST_AXES = 32

cdef dict torch_dtypes = {}


class GpuView(np.ndarray):
    """Only its description may be read: the host cannot touch its elements."""

    exporter = None  # the array that it describes, unless that is its base

    def __repr__(self):
        return f"<GPU memory: {self.shape} of {self.dtype}>"

    __str__ = __repr__


cdef object view_known_array(memory, str role, order):
    """Like view_on_gpu, or None if it is no GPU array of CuPy's or torch's."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    if type(memory) is getattr(cupy, "ndarray", None):
        pointer = memory.data
        gpu = this_gpu(pointer.device_id, role)
        (<Order?>order).follow(gpu, cupy.cuda.get_current_stream(gpu.ordinal).ptr)
        return view_at(memory, pointer.ptr, tuple(memory.shape), memory.strides, memory.dtype, 1)
    if type(memory) is not getattr(torch, "Tensor", None) or not memory.is_cuda or (
            memory.layout is not torch.strided or memory.is_conj() or memory.is_neg()):
        return None
    gpu = this_gpu(memory.get_device(), role)
    if (dtype := torch_dtypes.get(memory.dtype)) is None:
        sample = torch.empty(1, dtype=memory.dtype, device="cpu")
        dtype = torch_dtypes[memory.dtype] = view_capsule(export(sample)).dtype
    (<Order?>order).follow(gpu, torch.cuda.current_stream(gpu.ordinal).cuda_stream)
    return view_at(
        memory, memory.data_ptr(), tuple(memory.shape), memory.stride(), dtype, dtype.itemsize)


cdef object view_at(owner, u64 address, tuple shape, strides, cnp.dtype dtype, Py_ssize_t unit):
    cdef cnp.npy_intp lengths[MOST_AXES]
    cdef cnp.npy_intp steps[MOST_AXES]
    cdef int axis
    if 0 in shape:
        return np.empty(shape, dtype).view(GpuView)
    if len(shape) > MOST_AXES:
        raise ValueError(f"a GPU array has {len(shape)} axes; reshape it to {MOST_AXES} or fewer")
    if address == 0:
        raise ValueError(f"a GPU array of shape {shape} has no memory; its storage was freed")
    for axis in range(len(shape)):
        lengths[axis], steps[axis] = shape[axis], <Py_ssize_t>strides[axis] * unit
    Py_INCREF(dtype)
    view = new_array(
        GpuView, dtype, len(shape), lengths, steps, <void*>address, cnp.NPY_ARRAY_WRITEABLE, NULL)
    cnp.set_array_base(view, owner)
    return view


def view_on_gpu(memory, str role, Order order not None):
    """Also makes the order's stream wait for the work that the array's library has started."""
    if (view := view_known_array(memory, role, order)) is not None:
        return view
    order.is_foreign = True
    if not hasattr(memory, "__dlpack__"):
        return from_interface(memory, order)
    gpu = this_gpu(memory.__dlpack_device__()[1], role)
    stream, go_between = order.resolve(), None
    if order.is_capturing():  # it cannot wait for work outside the capture
        stream = UNORDERED
    elif gpu.runtime.vendor == "nvidia":
        stream = stream or LEGACY_STREAM
    elif stream in (LEGACY_STREAM, PER_THREAD_STREAM):  # which DLPack forbids on ROCm
        go_between = Order(None)
        stream = go_between.stream
    with gpu.current():
        view = view_capsule(export(memory, stream=stream)).view(GpuView)
    if go_between is not None:
        order.follow(gpu, stream)
    view.exporter = memory
    return view


def widened(view, role, order):
    """The same view, whose base is the whole array, as that of a NumPy view would be."""
    exporter = view.base if view.exporter is None else view.exporter
    base = getattr(exporter, "base", getattr(exporter, "_base", None))  # CuPy, torch
    if (isinstance(exporter, np.ndarray) or not hasattr(base, "__dlpack__")
            or not (whole := view_on_gpu(base, role, order)).flags.forc):
        return view
    offset = view.ctypes.data - whole.ctypes.data
    if not 0 <= offset <= whole.nbytes - view.nbytes:
        return view
    return GpuView(view.nbytes, np.uint8, whole, offset)


def private_view(shape, dtype, order=None):
    """Fresh memory, which peers can map. Keep it until the GPU is done with it, unless `order`
    orders memory and only its stream uses it."""
    stream = order if order is not None and order.orders_memory() else None
    block = this_gpu().allocate(math.prod(shape) * dtype.itemsize, stream)
    interface = {"version": 3, "shape": tuple(shape), "data": (block.address, False)}
    return view_of(block, interface | {"typestr": f"|V{dtype.itemsize}"}).view(dtype, GpuView)


cdef object view_of(owner, dict interface):
    return np.asarray(SimpleNamespace(owner=owner, __array_interface__=interface)).view(GpuView)


cdef object from_interface(memory, Order order):
    interface = dict(memory.__cuda_array_interface__)
    producer = interface.pop("stream", None) or 0
    order.follow(this_gpu(), 0 if producer == LEGACY_STREAM else producer)
    if 0 in interface["shape"]:
        return np.empty(interface["shape"], interface["typestr"]).view(GpuView)
    return view_of(memory, interface | {"version": 3})
