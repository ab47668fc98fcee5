cimport cython
cimport numpy as cnp
from libcpp.vector cimport vector

from ..._base.native cimport u64
from ..._transport.shm.typemap cimport TypeMap
from .datatypes cimport Element


cdef extern from "numpy/arrayobject.h":
    bint holds_references "PyDataType_REFCHK"(cnp.PyArray_Descr* descr) noexcept


cdef enum Access:
    READ
    WRITE   # every byte is overwritten
    UPDATE  # some bytes are kept or read
    PART    # and the rest may be another call's


@cython.final
cdef class Buffer:
    cdef str role      # its name in messages
    cdef u64 address
    cdef u64 nbytes
    cdef u64 itemsize
    cdef bint on_gpu
    cdef bint overreaches  # its copies write to more than the call names
    cdef bint is_private   # a copy of the user's
    cdef object order  # the Order for any work on a GPU
    cdef object owner  # keeps the bytes alive
    cdef list copies   # functions that copy received bytes out to the user's memory, or None

    # Scattered bytes stay where they are if it `maps`. `address` is then one of the typemap's.
    cdef bint maps
    cdef TypeMap typemap
    cdef Access access
    cdef bint keeps_padding  # an element with gaps counts as its whole extent

    # What its blocks hold.
    cdef int blocks
    cdef const u64* counts  # of a v-form's, in bytes
    cdef const u64* offsets
    cdef bint is_untyped    # the message names a datatype, so the owner's dtype says nothing
    cdef bint is_shapeless  # nor does its shape
    cdef u64 signature
    cdef vector[u64] rest   # see layout_of

    cdef int take_message(self, message, Access access, int blocks) except -1
    cdef int take_blocks(self, message, Access access, int blocks, u64* counts,
                         u64* offsets) except -1
    cdef int take_typed_blocks(self, message, Access access, int blocks, u64* counts,
                               u64* offsets) except -1
    cdef int take_memory(self, memory, Access access, bint may_map=*) except -1
    cdef cnp.ndarray pack_view(self, cnp.ndarray view, Access access, str order)
    cdef int turn(self, Access access) except -1
    cdef int narrow_blocks(self, u64 nbytes) except -1
    cdef Element resolve(self, memory, datatype)
    cdef int take_elements(self, memory, list blocks, Access access, u64* offsets) except -1
    cdef int take_map(self, TypeMap typemap, Access access) except -1
    cdef int pack_map(self) except -1
    cdef u64 entries(self, u64 extent, u64 skipped, int blocks) except? 0
    cdef int add_copy(self, copy) except -1
    cdef object as_bytes(self)
    cdef void share(self, Buffer other) noexcept
    cdef int make_private(self) except -1
    cdef int move_to_host(self, Access access) except -1
    cdef int move_to_gpu(self, Access access) except -1
    cdef int deliver(self) except -1
    cdef int refuse_overreach(self) except -1


cdef inline Buffer new_buffer(str role, order, bint maps=False):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.role, buffer.order, buffer.maps = role, order, maps
    return buffer


cdef inline u64 bytes_in(cnp.ndarray array) noexcept:
    cdef u64 nbytes = cnp.PyArray_ITEMSIZE(array)
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array)):
        nbytes *= cnp.PyArray_DIM(array, axis)
    return nbytes


cdef inline void point_at(Buffer buffer, cnp.ndarray array) noexcept:
    buffer.itemsize, buffer.nbytes = cnp.PyArray_ITEMSIZE(array), bytes_in(array)
    buffer.address = <u64>cnp.PyArray_DATA(array)
    buffer.owner = array


cdef inline bint is_plain(cnp.ndarray array, Access access) noexcept:
    """Whether an array needs nothing but its address and length."""
    return (cnp.PyArray_ISONESEGMENT(array) and cnp.PyArray_TYPE(array) != cnp.NPY_VOID
            and not holds_references(cnp.PyArray_DESCR(array))
            and (access == READ or cnp.PyArray_ISWRITEABLE(array)))


cdef inline int take(Buffer buffer, message, Access access, int blocks) except -1:
    """Take a message of `blocks` equal blocks. The usual case is inline."""
    buffer.blocks = blocks
    if cnp.PyArray_CheckExact(message) and is_plain(<cnp.ndarray>message, access):
        point_at(buffer, <cnp.ndarray>message)
        return 0
    return buffer.take_message(message, access, blocks)


cdef inline void drop(Buffer buffer) noexcept:
    buffer.address = buffer.nbytes = buffer.signature = 0
    buffer.on_gpu = buffer.overreaches = buffer.is_untyped = buffer.is_shapeless = False
    buffer.owner, buffer.is_private, buffer.keeps_padding = None, False, False
    if buffer.typemap is not None:
        buffer.typemap = None
    if buffer.copies is not None:
        buffer.copies = None


cdef inline bint overlap(u64 a, u64 a_bytes, u64 b, u64 b_bytes) noexcept nogil:
    return a < b + b_bytes and b < a + a_bytes and a_bytes != 0 and b_bytes != 0


cdef inline bint may_overlap(Buffer a, Buffer b) noexcept:
    cdef u64 a_start = a.address, a_bytes = a.nbytes, b_start = b.address, b_bytes = b.nbytes
    if a.typemap is not None:
        a_start, a_bytes = a.typemap.low, a.typemap.high - a.typemap.low
    if b.typemap is not None:
        b_start, b_bytes = b.typemap.low, b.typemap.high - b.typemap.low
    return overlap(a_start, a_bytes, b_start, b_bytes)
