from ..call.arguments cimport Arguments


cdef object spread_out(Arguments arguments)
cdef int combine(Arguments arguments, inputs, op) except -1
