# A signature says what a block's bytes hold, so that its two ends can compare. The high half is a
# type code and the low half a layout. Either is 0 if it says nothing, and then fits any other.

cimport numpy as cnp

from ..._base.native cimport u32, u64


# A type code is a kind, as NumPy has them, above a size and these bits.
cdef enum:
    VARIANT = 1  # unsigned or complex, which is only for messages
    SWAPPED = 2
    KIND_SHIFT = 24
    SIZE_SHIFT = 2
    BUILT_INS = 24  # NumPy's own type numbers are below this


# A layout is a digest of the lengths of a block's axes but the first, above these bits. Blocks of
# equal bytes and digest have one shape. One with fewer than two axes longer than 1 has no layout.
cdef enum:
    C_ORDER = 1
    FORTRAN_ORDER = 2
    FIXED_FORTRAN = 3  # no receiver can put its elements in another order
    ORDER = 3
    MIXED = 4          # it stands for several blocks, of which some have another layout
    DIGEST_SHIFT = 3


cpdef enum Fit:
    FITS
    TRANSPOSED  # the receiver must turn the block into its own order
    CLASHES


cdef u32 built_in_codes[BUILT_INS]  # UNKNOWN where the number does not say all
cdef enum:
    UNKNOWN = 1

cdef u32 look_up_code(dtype) noexcept


cdef inline u32 type_code(cnp.ndarray array) noexcept:
    cdef int number = cnp.PyArray_TYPE(array)
    if number < BUILT_INS and built_in_codes[number] != UNKNOWN and cnp.PyArray_ISNOTSWAPPED(array):
        return built_in_codes[number]
    return look_up_code(<object>cnp.PyArray_DESCR(array))


cdef inline u32 with_length(u32 digest, u64 length) noexcept nogil:
    digest = (digest + <u32>length) * 2654435761u
    return digest ^ digest >> 15


cdef inline bint types_clash(u64 first, u64 second) noexcept nogil:
    """Records may be received as plain numbers, and the reverse."""
    cdef u32 a = first >> 32, b = second >> 32
    return (a ^ b) & ~VARIANT != 0 and a != 0 and b != 0 and (
        (a >> KIND_SHIFT == c"V") == (b >> KIND_SHIFT == c"V"))


cdef inline Fit fit_of(u64 sent, u64 wanted) noexcept nogil:
    cdef u32 a = <u32>sent, b = <u32>wanted
    if types_clash(sent, wanted):
        return CLASHES
    if a == 0 or b == 0 or (a ^ b) >> DIGEST_SHIFT or not (a ^ b) & ORDER:
        return FITS
    return TRANSPOSED if a ^ b == ORDER else CLASHES


cdef inline u32 fixed(u64 signature) noexcept nogil:
    """Of a reduction's input. Its digest has the type, and elements of different orders would be
    combined for good."""
    return <u32>signature | (FIXED_FORTRAN if signature & FORTRAN_ORDER else 0)


cdef inline u64 merged(u64 first, u64 second) noexcept nogil:
    """For a message that has blocks of both."""
    cdef u64 code = first >> 32 or second >> 32
    cdef u32 a = <u32>first, b = <u32>second, layout = a or b
    if types_clash(first, second):
        code = <u64>c"*" << KIND_SHIFT
    if a != b:
        layout |= MIXED | (b & ORDER if (a ^ b) >> DIGEST_SHIFT == 0 else 0)
    return code << 32 | layout
