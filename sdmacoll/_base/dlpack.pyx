"""Reads DLPack capsules. NumPy's own reader refuses dtypes that it lacks, such as bfloat16."""

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

import numpy as np


cdef struct Tensor:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset


cdef struct VersionedTensor:
    uint32_t major
    uint32_t minor
    void* context
    void* deleter
    uint64_t flags
    Tensor tensor


cdef enum:
    READ_ONLY = 1

# DLPack's type codes that NumPy has a kind for. Items of other types are opaque.
cdef dict KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
# Opaque too, but marked, so that they can be told apart, and reduced without ml_dtypes.
OPAQUE_TYPES = {
    4: "bfloat16", 7: "float8_e3m4", 8: "float8_e4m3", 9: "float8_e4m3b11fnuz", 10: "float8_e4m3fn",
    11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz", 14: "float8_e8m0fnu"}
cdef dict MARKED = {
    code: np.dtype("V2" if name == "bfloat16" else "V1", metadata={"holds": name})
    for code, name in OPAQUE_TYPES.items()}
BFLOAT16 = MARKED[4]


cdef class Exported:
    """Holds a capsule without consuming it, so its own destructor ends the loan."""

    cdef object capsule
    cdef readonly dict __array_interface__


def view_capsule(capsule):
    """An array over the memory that `capsule` describes."""
    cdef VersionedTensor* versioned
    cdef Tensor* tensor
    cdef bint readonly = False
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        versioned = <VersionedTensor*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        if versioned.major != 1:
            raise BufferError(f"DLPack version {versioned.major} is not supported; 1 is")
        tensor, readonly = &versioned.tensor, versioned.flags & READ_ONLY
    else:
        tensor = <Tensor*>PyCapsule_GetPointer(capsule, "dltensor")
    cdef int bits = tensor.bits * tensor.lanes
    if bits % 8:
        raise BufferError(f"items of {bits} bits are not whole bytes; view the tensor as uint8")
    shape = tuple([tensor.shape[axis] for axis in range(tensor.ndim)])
    kind = KINDS.get(tensor.code, "V") if tensor.lanes == 1 else "V"
    if kind == "c" and bits < 64:
        kind = "V"
    typestr = f"={kind}{bits // 8}"
    marked = MARKED.get(tensor.code)
    if marked is not None and marked.itemsize * 8 != bits:
        marked = None
    if 0 in shape:
        return np.empty(shape, typestr if marked is None else marked)
    strides = None
    if tensor.strides != NULL:
        strides = tuple([tensor.strides[axis] * (bits // 8) for axis in range(tensor.ndim)])
    cdef Exported exported = Exported()
    exported.capsule = capsule
    exported.__array_interface__ = {
        "version": 3, "shape": shape, "strides": strides, "typestr": typestr,
        "data": (<size_t>tensor.data + tensor.byte_offset, readonly)}
    array = np.asarray(exported)
    return array if marked is None else array.view(marked)


def export(tensor, **options):
    """The tensor's capsule."""
    if getattr(tensor, "requires_grad", False):  # torch exports no Parameter
        tensor = tensor.detach()
    try:
        return tensor.__dlpack__(max_version=(1, 0), copy=False, **options)
    except TypeError:
        return tensor.__dlpack__(**options)
