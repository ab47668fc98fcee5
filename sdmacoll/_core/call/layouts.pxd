cimport numpy as cnp
from libcpp.vector cimport vector

from ..._base.native cimport u32, u64
from .buffers cimport Access, Buffer
from .signatures cimport C_ORDER, DIGEST_SHIFT, FORTRAN_ORDER, type_code, with_length


cdef int reconcile(Buffer leader, Access leaders_access, Buffer other, Access others_access,
                   bint by_rows) except -1
cdef int make_room_by_rows(Buffer send, Buffer recv) except -1
cdef int turn_back(Buffer buffer, u64 offset, u64 nbytes, u64 sent, u64 wanted) except -1


cdef inline u32 layout_of(cnp.ndarray array, int blocks, bint by_rows,
                          vector[u64]* rest) noexcept:
    """Of each of the blocks into which the first axis is cut. `by_rows` is for a v-form, where that
    axis counts even if it has one row. `rest` gets the lengths in the digest, and the item's."""
    cdef u32 digest = cnp.PyArray_ITEMSIZE(array)
    cdef int axis, long_axes = 0
    cdef u64 length
    if rest != NULL:
        rest.assign(1, digest)
    for axis in range(cnp.PyArray_NDIM(array)):
        length = cnp.PyArray_DIM(array, axis)
        if length > 1 and blocks > 1 and not by_rows:
            if length % blocks:
                return 0
            length, blocks = length // blocks, 1
        if length > 1 and (axis if by_rows else long_axes):
            digest = with_length(digest, length)
            if rest != NULL:
                rest.push_back(length)
        long_axes += length > 1
    if long_axes < 2:
        return 0
    return digest << DIGEST_SHIFT | (
        FORTRAN_ORDER if cnp.PyArray_IS_F_CONTIGUOUS(array) else C_ORDER)


cdef inline void sign(Buffer buffer, bint by_rows) noexcept:
    """Find the signature of its blocks, taking them to be cut from its first axis."""
    buffer.signature = 0
    if buffer.nbytes == 0:
        return
    if not buffer.is_untyped:
        buffer.signature = <u64>type_code(<cnp.ndarray>buffer.owner) << 32
    if cnp.PyArray_NDIM(<cnp.ndarray>buffer.owner) > 1 and not buffer.is_shapeless:
        buffer.signature |= layout_of(
            <cnp.ndarray>buffer.owner, buffer.blocks, by_rows, &buffer.rest)


cdef inline bint is_fortran(Buffer buffer) noexcept:
    return (buffer.nbytes != 0 and not cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>buffer.owner)
            and buffer.typemap is None and not buffer.is_shapeless)
