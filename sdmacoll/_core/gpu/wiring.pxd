cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport Link
from ..._gpu.native cimport Exchange, Neighbour


@cython.final
cdef class Wiring:
    cdef vector[Link] links
    cdef vector[Neighbour] neighbours
    cdef Exchange model
