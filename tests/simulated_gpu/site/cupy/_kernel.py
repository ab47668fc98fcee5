import ctypes
import functools

import numpy as np

from ._array import ndarray
from .cuda import MemoryPointer, runtime
from .cuda.stream import _or_current


class CompileException(Exception):
    pass


def _output(rtc, program, what):
    size = ctypes.c_size_t()
    getattr(rtc, f"hiprtcGet{what}Size")(program, ctypes.byref(size))
    output = ctypes.create_string_buffer(size.value)
    getattr(rtc, f"hiprtcGet{what}")(program, output)
    return output.raw


@functools.cache
def _compile(code, options):
    rtc, program = ctypes.CDLL("libhiprtc.so"), ctypes.c_void_p()
    rtc.hiprtcCreateProgram(ctypes.byref(program), code.encode(), b"kernel.cu", 0, None, None)
    try:
        words = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        if rtc.hiprtcCompileProgram(program, len(options), words):
            raise CompileException(_output(rtc, program, "ProgramLog").decode())
        return _output(rtc, program, "Code")
    finally:
        rtc.hiprtcDestroyProgram(ctypes.byref(program))


@functools.cache
def _load(code, options, name, device):
    module = runtime._get("hipModuleLoadData", _compile(code, options))
    return runtime._get("hipModuleGetFunction", module, name.encode())


def _by_value(argument):
    if isinstance(argument, ndarray):
        argument = argument.data
    if argument is None or isinstance(argument, MemoryPointer):
        return np.array(int(argument or 0), np.uint64)
    if not isinstance(argument, np.ndarray | np.generic | int | float | complex):
        raise TypeError(f"Unsupported type {type(argument)}")
    if np.size(argument) != 1:
        raise TypeError("Only numpy.ndarrays of size one can be passed by value")
    return np.array(argument)


class RawKernel:
    def __init__(self, code, name, options=(), backend="nvrtc"):
        if not isinstance(options, tuple):
            raise TypeError("options must be a tuple")
        self.code, self.name, self.options, self.backend = code, name, options, backend

    def _function(self):
        return _load(self.code, self.options, self.name, runtime.getDevice())

    def compile(self, log_stream=None):
        self._function()

    def __call__(self, grid, block, args, *, shared_mem=0, stream=None):
        values = [_by_value(argument) for argument in args]
        # The null at the end makes the runtime refuse a call with too few arguments.
        pointers = (ctypes.c_void_p * (len(values) + 1))(*(value.ctypes.data for value in values))
        sizes = map(int, (*grid, 1, 1)[:3] + (*block, 1, 1)[:3])
        runtime._call(
            "hipModuleLaunchKernel",
            self._function(),
            *sizes,
            shared_mem,
            _or_current(stream).ptr,
            pointers,
            None,
        )
