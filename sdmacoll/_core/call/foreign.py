"""Views other libraries' memory as NumPy arrays."""

import re
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..._base.dlpack import export, view_capsule
from .gpu_order import Order
from .gpu_views import GPU_DEVICES, view_on_gpu

_HOST_DEVICES = (1, 3, 11)  # DLPack's CPU, and its pinned CUDA and ROCm host memory
_NUMBER = re.compile(r"[@=<>!]?([?bhHiIlLqQefd]|Z[fd])")  # "B" is left out, as raw bytes
_NOTHING = np.empty(0, np.uint8)


def as_array(memory: Any, role: str, order: Order) -> NDArray[Any]:
    """A view with the same shape, strides and item size. The dtype may be an opaque one."""
    if isinstance(memory, np.ndarray):
        return memory
    if memory is None or memory is MPI.BOTTOM:
        return _NOTHING
    try:
        view = memoryview(memory)
    except (TypeError, BufferError):
        pass
    else:
        return _from_buffer(view)
    if hasattr(memory, "__dlpack__"):
        device = memory.__dlpack_device__()[0]
        if device in _HOST_DEVICES:
            return view_capsule(export(memory))
        if device not in GPU_DEVICES:
            raise TypeError(
                f"{role} is on a device of DLPack's type {int(device)}, which is neither the host "
                "nor a ROCm or CUDA GPU; copy it to one of those"
            )
    elif not hasattr(memory, "__cuda_array_interface__"):
        raise TypeError(
            f"{role} is of type {type(memory).__name__}; expected an array, an object with the "
            "buffer or DLPack protocol, or a list such as [buffer, count, datatype], whose first "
            "item is then the buffer"
        )
    return view_on_gpu(memory, role, order)


def _from_buffer(view: memoryview) -> NDArray[Any]:
    if not view.nbytes:
        return _NOTHING
    # NumPy cannot parse every format, and only needs to for numbers, strides and to refuse objects.
    codes = re.sub(r":[^:]*:", "", view.format)  # without the names of fields
    if view.c_contiguous and "O" not in codes and not _NUMBER.fullmatch(codes):
        return np.frombuffer(view, f"V{view.itemsize}").reshape(view.shape or ())
    return np.asarray(view)


def may_hide_fields(array: NDArray[Any]) -> bool:
    """Whether it is a view with gaps in its items, which may hold fields that it does not show."""
    if array.base is None or not array.dtype.fields:
        return False
    return sum(field[0].itemsize for field in array.dtype.fields.values()) < array.itemsize
