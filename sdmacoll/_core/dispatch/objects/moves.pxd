from .exchange cimport Exchange


cdef object bcast(Exchange exchange, obj, int root)
cdef object gather(Exchange exchange, obj, int root)
cdef object scatter(Exchange exchange, objects, int root)
cdef list allgather(Exchange exchange, obj)
cdef list alltoall(Exchange exchange, objects)
