"""Takes users' buffers as flat bytes in host memory. Device arrays are staged."""

import functools
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.dlpack import view_capsule
from .._gpu import discovery
from .._gpu.runtime import Runtime

Bytes = NDArray[np.uint8]

_HOST = (1, 3, 11)  # DLPack's CPU, and its pinned CUDA and ROCm host memory
_CUDA, _ROCM, _CUDA_MANAGED = 2, 10, 13


class DeviceArray:
    """Copies run after the work on the array library's current stream, and are waited for."""

    def __init__(self, tensor: Any, writable: bool) -> None:
        kind, self._device = map(int, tensor.__dlpack_device__())
        if kind not in (_CUDA, _ROCM, _CUDA_MANAGED):
            raise TypeError(f"DLPack device type {kind} is not supported; copy it to the host")
        self._runtime = discovery.load()
        if (kind == _ROCM) != (self._runtime.vendor == "amd"):
            raise TypeError(
                f"the array is on DLPack device type {kind}, but this process's GPU runtime is "
                f"{self._runtime.library}; copy it to the host"
            )
        with discovery.on_device(self._runtime, self._device):
            self._stream = _stream(self._runtime, self._device)
            self._layout = _export(tensor, stream=self._stream)  # never read: it is not mapped
        _check(self._layout.flags.c_contiguous, not self._layout.flags.writeable, writable)
        self.staging = allocate(self._layout.nbytes).data

    def download(self) -> memoryview:
        self._copy(address_of(self.staging), self._layout.ctypes.data, len(self.staging))
        return self.staging

    def upload(self, nbytes: int) -> None:
        self._copy(self._layout.ctypes.data, address_of(self.staging), nbytes)

    def _copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            with discovery.on_device(self._runtime, self._device):
                self._runtime.copy_async(target, source, nbytes, self._stream)
                self._runtime.stream_synchronize(self._stream)


@functools.cache
def _stream(runtime: Runtime, device: int) -> int:
    return runtime.stream_create()


def allocate(nbytes: int) -> Bytes:
    return np.empty(nbytes, np.uint8)


def address_of(view: memoryview) -> int:
    return np.frombuffer(view, np.uint8).ctypes.data


def source(buffer: Any) -> memoryview:
    taken = take(buffer, False)
    return taken if isinstance(taken, memoryview) else taken.download()


def target(buffer: Any) -> tuple[memoryview, DeviceArray | None]:
    """Where to receive, and the device array to upload to afterwards."""
    taken = take(buffer, True)
    return (taken, None) if isinstance(taken, memoryview) else (taken.staging, taken)


def take(buffer: Any, writable: bool) -> memoryview | DeviceArray:
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError, BufferError):
        if isinstance(buffer, np.ndarray):  # of a type that the buffer protocol lacks
            return _flatten(buffer, writable)
        if not hasattr(buffer, "__dlpack__"):
            raise TypeError(
                f"expected an object with the buffer or DLPack protocol, not a "
                f"{type(buffer).__name__}; encode it as bytes first"
            ) from None
        if buffer.__dlpack_device__()[0] in _HOST:
            return _flatten(_export(buffer), writable)
        return DeviceArray(buffer, writable)
    if "O" in view.format:
        _refuse_objects("O" in re.sub(":[^:]*:", "", view.format))  # not in the names of fields
    _check(view.c_contiguous, view.readonly, writable)
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def _export(tensor: Any, **options: int) -> NDArray[Any]:
    if getattr(tensor, "requires_grad", False):  # torch exports no Parameter
        tensor = tensor.detach()
    try:
        return view_capsule(tensor.__dlpack__(max_version=(1, 0), copy=False, **options))
    except TypeError:
        return view_capsule(tensor.__dlpack__(**options))


def _flatten(array: NDArray[Any], writable: bool) -> memoryview:
    _refuse_objects(array.dtype.hasobject)
    _check(array.flags.c_contiguous, not array.flags.writeable, writable)
    return array.reshape(-1).view(np.uint8).data


def _refuse_objects(has_objects: bool) -> None:
    if has_objects:
        raise TypeError("the buffer holds Python objects; encode them as bytes first")


def _check(contiguous: bool, readonly: bool, writable: bool) -> None:
    if not contiguous:
        raise ValueError("the buffer is not C-contiguous; use a copy, as ascontiguousarray makes")
    if readonly and writable:
        raise ValueError("the buffer is read-only; use a bytearray or a writable array")
