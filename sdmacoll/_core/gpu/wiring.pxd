cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport Link, u64
from ..._gpu.native cimport Exchange, Neighbour


@cython.final
cdef class Wiring:
    cdef vector[Link] links
    cdef vector[Neighbour] neighbours
    cdef Exchange model

    cdef int connect_off_node(self, context, net_proxy, int rank, bint by_host) except -1


cdef u64 post_bytes(int size) noexcept
