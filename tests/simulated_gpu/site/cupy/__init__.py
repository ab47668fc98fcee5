"""A small part of CuPy 14 for ROCm, over the simulated runtime. Every public name is CuPy's."""

from numpy import (
    bool_,
    complex64,
    complex128,
    dtype,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)

from . import cuda
from ._array import (
    array,
    asarray,
    ascontiguousarray,
    asnumpy,
    empty,
    empty_like,
    from_dlpack,
    full,
    ndarray,
    ones,
    zeros,
    zeros_like,
)
from ._kernel import RawKernel
from .cuda.memory import _default_pool

__version__ = "14.2.0"
__all__ = [
    "RawKernel",
    "array",
    "asarray",
    "ascontiguousarray",
    "asnumpy",
    "bool_",
    "complex64",
    "complex128",
    "cuda",
    "dtype",
    "empty",
    "empty_like",
    "float16",
    "float32",
    "float64",
    "from_dlpack",
    "full",
    "get_default_memory_pool",
    "int8",
    "int16",
    "int32",
    "int64",
    "ndarray",
    "ones",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "zeros",
    "zeros_like",
]


def get_default_memory_pool():
    return _default_pool
