"""CuPy arrays over the GPU heap. Nothing else in the library needs CuPy."""

import importlib
import math
from typing import Any

import numpy as np

from .._gpu.context import this_gpu
from .._gpu.discovery import load
from .._gpu.heap import Block

_EXTRAS = {"amd": "rocm", "nvidia": "cuda"}


def require_cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        extra = _EXTRAS[load().vendor]  # with no GPU at all, that is the better complaint
        raise ImportError(
            f"device='gpu' makes CuPy arrays, but CuPy cannot be imported ({error}). Install the "
            f"extra `sdmacoll[{extra}]`, or pass your own GPU tensors, which need no CuPy."
        ) from error


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any], zeroed: bool) -> Any:
    cupy, nbytes = require_cupy(), math.prod(shape) * dtype.itemsize
    gpu = this_gpu(cupy.cuda.Device().id, "CuPy's current device")
    stream = cupy.cuda.get_current_stream()
    block = gpu.allocate_shared(nbytes, stream)
    if zeroed and nbytes:
        gpu.runtime.memset_async(block.address, 0, nbytes, stream.ptr)
    return over(block, shape, dtype)


def over(block: Block, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    cupy, ordinal = require_cupy(), this_gpu().ordinal
    with cupy.cuda.Device(ordinal):
        block.stream = cupy.cuda.get_current_stream()
        memory = cupy.cuda.UnownedMemory(block.address, block.nbytes, block, ordinal)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))
