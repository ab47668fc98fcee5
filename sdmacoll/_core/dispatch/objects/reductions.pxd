from .exchange cimport Exchange


cdef int number_of(op) except -1
cdef object reduce(Exchange exchange, obj, op, int root)
cdef object allreduce(Exchange exchange, obj, op)
cdef object scan(Exchange exchange, obj, op, bint is_exclusive)
