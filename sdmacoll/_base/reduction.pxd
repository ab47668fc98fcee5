# The C++ headers for reductions, as Cython sees them. Their comments are the reference.

from libcpp cimport bool

from .native cimport Reduction, u32


cdef extern from "sdmacoll/reduction.h" namespace "sdmacoll" nogil:
    cdef enum:
        kSum, kProd, kMin, kMax, kLand, kLor, kLxor, kBand, kBor, kBxor, kAvg, kReduceOps
        kMinLoc, kMaxLoc
        kInt8, kInt16, kInt32, kInt64, kUint8, kUint16, kUint32, kUint64, kBool
        kFloat16, kBfloat16, kFloat32, kFloat64, kComplex64, kComplex128, kElementTypes

    u32 element_bytes(Reduction reduction) noexcept
    u32 partial_bytes(Reduction reduction) noexcept
    bool is_defined(Reduction reduction) noexcept


cdef extern from "reduce.h" namespace "sdmacoll" nogil:
    cdef struct LocalReduce:
        const char** sources
        char** targets
        size_t elements
        int source_count
        int target_count
        int streamed
        int ranks
        bool from_partials
        bool to_partials
