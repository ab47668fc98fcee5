from ..._base.reduction cimport LocalReduce, Reduction


cdef void reduce(Reduction reduction, const LocalReduce* work) noexcept nogil
