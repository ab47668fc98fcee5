"""Applies an op from MPI.Op.Create to all ranks' inputs, in rank order."""

cimport numpy as cnp

from ..._transport.shm.copy cimport copy_bytes
from ..call.operation cimport Call, result_bytes

from mpi4py import MPI

from ..._base.mpi_library import address_in_mpi

cnp.import_array()

# A handle is an int or a pointer, and either is passed in a register.
ctypedef int (*ReduceLocal)(const void* first, void* second, int count, size_t datatype,
                            size_t op) noexcept

cdef ReduceLocal reduce_local = <ReduceLocal><size_t>address_in_mpi("MPI_Reduce_local")


cdef object spread_out(Arguments arguments):
    """An array with this rank's input, in its place among the others' if it gets the result."""
    cdef const Call* call = &arguments.call
    cdef bint receives = result_bytes(call, call.rank) != 0
    cdef cnp.npy_intp nbytes = call.total * (call.size if receives else 1)
    inputs = cnp.PyArray_SimpleNew(1, &nbytes, cnp.NPY_UINT8)
    copy_bytes(<char*>cnp.PyArray_DATA(inputs) + receives * call.rank * call.total,
               <char*>arguments.send.address, call.total)
    return inputs


cdef int combine(Arguments arguments, inputs, op) except -1:
    cdef const Call* call = &arguments.call
    cdef char* first = <char*>cnp.PyArray_DATA(inputs)
    cdef char* last = first + (call.size - 1) * call.total
    cdef size_t datatype = arguments.element.datatype.handle, function = op.handle
    cdef int count = call.total // arguments.element.size, peer, code
    for peer in range(call.size - 2, -1, -1):
        if code := reduce_local(first + peer * call.total, last, count, datatype, function):
            raise MPI.Exception(code)
    copy_bytes(<char*>arguments.recv.address, last, call.total)
    return 0
