"""The type codes of dtypes, and the words for a signature."""

import zlib

import numpy as np

from ..._base.dlpack import OPAQUE_TYPES

cnp.import_array()

cdef enum:
    SIZE_MASK = (1 << KIND_SHIFT - SIZE_SHIFT) - 1
    UNIT_BITS = 4

cdef list OPAQUE_NAMES = list(OPAQUE_TYPES.values())
cdef list UNITS = "generic Y M W D h m s ms us ns ps fs as".split()
cdef dict known = {}


cdef u32 code_of(dtype) except? 0:
    """Single bytes, and items that NumPy knows nothing of, have none: they are raw."""
    cdef u32 flags = 0 if dtype.isnative else SWAPPED
    kind, size = dtype.kind, dtype.itemsize
    name = (dtype.metadata or {}).get("holds", dtype.name)
    if name in OPAQUE_NAMES:
        kind, size = "x", OPAQUE_NAMES.index(name)
    elif dtype.names:
        fields = [dtype.fields[field] for field in dtype.names]
        parts = [(at, part.shape, code_of(part.base) & ~VARIANT) for part, at, *_ in fields]
        size = zlib.crc32(repr((size, parts)).encode())
    elif kind == "V" or (size == 1 and kind != "b"):
        return 0
    elif kind in "uc":
        kind, size, flags = ("i", size, flags | VARIANT) if kind == "u" else (
            "f", size // 2, flags | VARIANT)
    elif kind in "mM":
        unit, count = np.datetime_data(dtype)
        size = count << UNIT_BITS | UNITS.index(unit)
    return ord(kind) << KIND_SHIFT | (size & SIZE_MASK) << SIZE_SHIFT | flags


cdef u32 look_up_code(dtype) noexcept:
    if dtype.metadata is not None:  # which a dtype's hash leaves out
        key = dtype, dtype.metadata.get("holds")
    else:
        key = dtype
    if key not in known:
        known[key] = code_of(dtype)
    return known[key]


cdef int fill_table() except -1:
    cdef int number
    for number in range(BUILT_INS):
        dtype = cnp.PyArray_DescrFromType(number)
        built_in_codes[number] = code_of(dtype) if dtype.kind in "biufc" else UNKNOWN
    return 0


fill_table()


def fit(u64 sent, u64 wanted):
    return fit_of(sent, wanted)


def differ_in_type(u64 first, u64 second):
    return types_clash(first, second)


def is_mixture(u64 signature):
    """Whether it stands for blocks of several dtypes."""
    return signature >> 32 >> KIND_SHIFT == ord("*")


def dtype_name(u64 signature):
    cdef u32 code = signature >> 32
    kind, size = chr(code >> KIND_SHIFT), code >> SIZE_SHIFT & SIZE_MASK
    if is_mixture(signature):
        return "several dtypes"
    if kind == "V":
        return f"records (whose fields' checksum is {size:x})"
    if kind == "x":
        return OPAQUE_NAMES[size]
    if kind in "mM":
        size = f"8[{size >> UNIT_BITS}{UNITS[size % (1 << UNIT_BITS)]}]"
    elif kind == "U":
        size //= 4
    elif code & VARIANT:
        kind, size = ("u", size) if kind == "i" else ("c", 2 * size)
    return str(np.dtype(f"{kind}{size}").newbyteorder("S" if code & SWAPPED else "="))


def order_name(u64 signature):
    if signature & MIXED:
        return "more than one order"
    return "C order" if signature & ORDER == C_ORDER else "Fortran order"
