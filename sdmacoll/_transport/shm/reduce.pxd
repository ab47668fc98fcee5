from ..._base.reduction cimport Fold, Reduction


cdef void reduce(Reduction reduction, const Fold* fold) noexcept nogil
