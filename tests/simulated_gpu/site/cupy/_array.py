"""Device arrays. Each has a layout: a NumPy array at the device's address, which does the index
arithmetic and must never be read. Layouts are not passed to Python functions, since a traceback
that printed the argument would fault."""

import math

import numpy as np

from . import _dlpack
from .cuda import Device, MemoryPointer, UnownedMemory, alloc, get_current_stream, runtime
from .cuda.stream import _BaseStream, _or_current


class _Described:
    def __init__(self, memptr, shape, dtype, strides):
        self.memptr = memptr
        self.__array_interface__ = {
            "version": 3,
            "data": (memptr.ptr or 256, False),  # NumPy would allocate in place of a null
            "shape": shape,
            "typestr": f"V{dtype.itemsize}",
            "strides": strides,
        }


def _address(array):
    return array.data.ptr if isinstance(array, ndarray) else array.ctypes.data


def _assign(target, source, stream=None):
    """Both have one shape and dtype. A source on the host is contiguous, or a broadcast of that."""
    if target.size == 0:
        return
    axes = [
        axis
        for axis in zip(target.shape, target.strides, source.strides, strict=True)
        if axis[0] > 1
    ]
    run = target.itemsize
    while axes and axes[-1][1:] == (run, run):
        run *= axes.pop()[0]
    staged = run + sum((length - 1) * stride for length, _, stride in axes)
    table = np.array(axes, np.int64)
    runtime._call(
        "simgpu_assign",
        _address(target),
        _address(source),
        table.ctypes.data,
        len(axes),
        run,
        0 if isinstance(source, ndarray) else staged,
        _or_current(stream).ptr,
    )


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        shape = tuple(map(int, shape)) if np.iterable(shape) else (int(shape),)
        dtype = np.dtype(dtype)
        if min(shape, default=0) < 0:
            raise ValueError("Negative dimensions are not allowed")
        if dtype.kind not in "biufcV":
            raise ValueError(f"Unsupported dtype {dtype}")
        if strides is None and order == "F":
            strides = [dtype.itemsize * math.prod(shape[:axis]) for axis in range(len(shape))]
        self.data = alloc(math.prod(shape) * dtype.itemsize) if memptr is None else memptr
        self.base = None
        described = _Described(self.data, shape, dtype, strides and tuple(strides))
        self._layout = np.asarray(described).view(dtype)

    shape = property(lambda self: self._layout.shape)
    strides = property(lambda self: self._layout.strides)
    dtype = property(lambda self: self._layout.dtype)
    ndim = property(lambda self: self._layout.ndim)
    size = property(lambda self: self._layout.size)
    itemsize = property(lambda self: self._layout.itemsize)
    nbytes = property(lambda self: self._layout.nbytes)
    flags = property(lambda self: self._layout.flags)
    device = property(lambda self: self.data.device)
    T = property(lambda self: self.transpose())

    def __len__(self):
        return len(self._layout)

    def __repr__(self):
        return f"<device array {self.shape} of {self.dtype} at {self.data.ptr:#x}>"

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed; use `.get()`")

    def __eq__(self, other):
        raise NotImplementedError("the stand-in does no arithmetic; compare after `.get()`")

    def _derive(self, change):
        view = object.__new__(ndarray)
        view._layout = change()
        view.data = self.data + (view._layout.ctypes.data - self._layout.ctypes.data)
        view.base = self if self.base is None else self.base
        return view

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        basic = (int, np.integer, slice, type(None), type(...))
        if not all(isinstance(part, basic) and not isinstance(part, bool) for part in key):
            raise NotImplementedError("the stand-in has only basic indexing")
        return self._derive(lambda: self._layout[key if ... in key else (*key, ...)])

    def __setitem__(self, key, value):
        target = self[key]
        if isinstance(value, ndarray) and value.dtype == self.dtype:
            source = value.copy() if value.data.mem is self.data.mem else value
            _assign(target, source._derive(lambda: np.broadcast_to(source._layout, target.shape)))
        else:
            host = np.asarray(asnumpy(value)).astype(self.dtype, order="C", copy=False)
            _assign(target, np.broadcast_to(host, target.shape))

    def view(self, dtype=None):
        return self._derive(lambda: self._layout.view(self.dtype if dtype is None else dtype))

    def transpose(self, *axes):
        return self._derive(lambda: self._layout.transpose(*axes))

    def reshape(self, *shape, order="C"):
        if order != "C":
            raise NotImplementedError("the stand-in reshapes only in C order")
        source = self if self.flags.c_contiguous else self.copy()
        return source._derive(lambda: source._layout.reshape(*shape))

    def ravel(self, order="C"):
        return self.reshape(-1, order=order)

    def fill(self, value):
        self[...] = value

    def copy(self, order="C"):
        with self.device:
            result = ndarray(self.shape, self.dtype, order=order)
            _assign(result, self)
        return result

    def get(self, stream=None, order="C", out=None, blocking=True):
        out = np.empty(self.shape, self.dtype, order) if out is None else out
        self._check_matches(out)
        with self.device:
            _assign(out, self, stream)
        return out

    def set(self, arr, stream=None):
        self._check_matches(arr)
        if not (self.flags.c_contiguous or self.flags.f_contiguous):
            raise RuntimeError("Cannot set to non-contiguous array")
        with self.device:
            _assign(self, np.asarray(arr, order="C"), stream)
            if stream is None:
                get_current_stream().synchronize()

    def _check_matches(self, host):
        if not isinstance(host, np.ndarray) or host.dtype != self.dtype:
            raise TypeError(f"expected a numpy.ndarray of {self.dtype}")
        if host.shape != self.shape:
            raise ValueError(f"Shape mismatch: {self.shape} and {host.shape}")

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    @property
    def __cuda_array_interface__(self):
        interface = {"shape": self.shape, "typestr": self.dtype.str, "descr": self.dtype.descr}
        interface |= {"version": 3, "stream": get_current_stream().ptr or 1}
        interface["strides"] = None if self.flags.c_contiguous else self.strides
        return interface | {"data": (self.data.ptr if self.size else 0, False)}

    def __dlpack_device__(self):
        return _dlpack.ROCM, self.data.device_id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("only the array itself can be exported")
        stream = 0 if stream is None else stream
        if not isinstance(stream, int) or stream < -1 or stream in (1, 2):
            raise ValueError(f"On ROCm/HIP, a stream is -1, 0 or above 2, not {stream}")
        current = get_current_stream()
        if stream not in (-1, current.ptr):
            _BaseStream(stream).wait_event(current.record())
        options = {"max_version": max_version} if max_version and max_version[0] >= 1 else {}
        return _dlpack.relabelled(self._layout.__dlpack__(**options), *self.__dlpack_device__())


def from_dlpack(array, *, device=None, copy=None):
    kind, number = array.__dlpack_device__()
    if kind != _dlpack.ROCM:
        raise TypeError(f"Unsupported array type: {kind}")
    if device is not None:
        raise NotImplementedError("from_dlpack() does not support device yet.")
    with Device(number):
        stream = get_current_stream().ptr
        try:
            capsule = array.__dlpack__(stream=stream, max_version=(1, 0), copy=copy)
        except TypeError:
            capsule = array.__dlpack__(stream=stream)
    layout = _dlpack.layout_in(capsule)
    memory = UnownedMemory(layout.ctypes.data, layout.nbytes, [layout], number)
    return ndarray(layout.shape, layout.dtype, MemoryPointer(memory, 0), layout.strides)


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def zeros(shape, dtype=float, order="C"):
    result = empty(shape, dtype, order)
    runtime._call("hipMemsetAsync", result.data.ptr, 0, result.nbytes, get_current_stream().ptr)
    return result


def full(shape, fill_value, dtype=None, order="C"):
    result = empty(shape, np.asarray(fill_value).dtype if dtype is None else dtype, order)
    result.fill(fill_value)
    return result


def ones(shape, dtype=float, order="C"):
    return full(shape, 1, dtype, order)


def empty_like(prototype, dtype=None):
    return empty(prototype.shape, prototype.dtype if dtype is None else dtype)


def zeros_like(a, dtype=None):
    return zeros(a.shape, a.dtype if dtype is None else dtype)


def array(obj, dtype=None):
    source = obj if isinstance(obj, ndarray) else np.asarray(obj, dtype)
    order = "F" if source.flags.f_contiguous and not source.flags.c_contiguous else "C"
    result = empty(source.shape, source.dtype if dtype is None else dtype, order)
    result[...] = source
    return result


def asarray(a, dtype=None):
    if isinstance(a, ndarray) and (dtype is None or a.dtype == dtype):
        return a
    return array(a, dtype)


def ascontiguousarray(a, dtype=None):
    a = asarray(a, dtype)
    return a if a.flags.c_contiguous else a.copy()


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    return a.get(stream, order, out) if isinstance(a, ndarray) else np.asarray(a, order=order)
