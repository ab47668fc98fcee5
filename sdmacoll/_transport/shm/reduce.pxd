from ..._base.native cimport Link, Plan, Step, u32
from ..._base.reduction cimport LocalReduce, Reduction


cdef void reduce(Reduction reduction, const LocalReduce* work) noexcept nogil
cdef u32 local_reduce(
        const Plan* plan, const Step* first, u32 round, const Link* links, int rank) noexcept nogil
