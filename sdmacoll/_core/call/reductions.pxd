from ..._base.reduction cimport Reduction


# 1 if our kernels do it, and 0 if it goes to MPI. Then `op` is kReduceOps if the op is the reason,
# and `type` is kElementTypes if the type is. `element` is a dtype, an MPI.Datatype or a type code.
cdef int find_reduction(op, element, Reduction* found) except -1
cdef int refuse_swapped(dtype) except -1
cdef bint find_plain_reduction(op, void* dtype, Reduction* found) noexcept
cdef bint is_datatype_of(datatype, void* dtype) noexcept
