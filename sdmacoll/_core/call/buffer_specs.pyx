"""Reads mpi4py's lists of a buffer, counts, displacements and datatypes."""

cimport numpy as cnp
from cpython.number cimport PyIndex_Check

from mpi4py import MPI

cnp.import_array()

cdef type Datatype = MPI.Datatype
cdef object IN_PLACE = MPI.IN_PLACE


cdef bint is_in_place(message) except -1:
    if isinstance(message, (list, tuple)):
        return len(message) > 1 and message[0] is IN_PLACE
    return message is IN_PLACE or message is None


cdef tuple split(message, str role, bint per_rank):
    """Returns memory, count, displacement and datatype, as mpi4py reads a message."""
    if not isinstance(message, (list, tuple)):
        return message, None, None, None
    cdef Py_ssize_t items = len(message)
    displacement = datatype = None
    if items == 4:
        return tuple(message)
    if items == 3:
        memory, count, datatype = message
    elif items == 2:
        memory, count = message
        if isinstance(count, (Datatype, str)):
            return memory, None, None, count
    else:
        raise ValueError(
            f"{role} is a list of {items} items; expected [buffer, datatype], "
            "[buffer, count, datatype] or [buffer, count, displacement, datatype]")
    if isinstance(count, tuple) or (isinstance(count, list) and not per_rank):
        if len(count) != 2:
            raise ValueError(
                f"{role} has {count!r} where a (count, displacement) pair belongs; "
                "pass counts for each rank as a list")
        count, displacement = count
    return memory, count, displacement, datatype


cdef tuple split_typed(message, str role, int blocks):
    """Likewise for Alltoallw, where each of the last three has an item for each rank."""
    counts = displacements = None
    if not isinstance(message, (list, tuple)) or not 2 <= len(message) <= 4:
        raise ValueError(
            f"{role} must be [buffer, datatypes], [buffer, (counts, displacements), datatypes] or "
            "[buffer, counts, displacements, datatypes], with displacements in bytes")
    if len(message) > 2:
        counts, displacements = message[1] if len(message) == 3 else message[1:3]
    counts = [1] * blocks if counts is None else counts
    displacements = [0] * blocks if displacements is None else displacements
    for what, values in (("displacement", displacements), ("datatype", message[-1])):
        require_one_each(values, blocks, role, what)
    return message[0], counts, displacements, message[-1]


cdef object datatype_in(message, str role):
    """The datatype or type code that a message names, or None."""
    return split(message, role, False)[3]


cdef Py_ssize_t natural(value, str role, str what) except -1:
    if not PyIndex_Check(value):
        raise TypeError(f"{role} has the {what} {value!r}, where an integer belongs")
    cdef Py_ssize_t number = value
    if number < 0:
        raise ValueError(f"{role} has the negative {what} {number}")
    return number


cdef inline int require_one_each(values, int blocks, str role, str what) except -1:
    if len(values) != blocks:
        raise ValueError(
            f"{role} has {len(values)} {what}s, but needs one for each of the {blocks} ranks")
    return 0


cdef int read_numbers(values, u64* numbers, int blocks, str role, str what) except -1:
    cdef int i
    if cnp.PyArray_Check(values):
        values = values.tolist()
    require_one_each(values, blocks, role, what)
    for i in range(blocks):
        numbers[i] = natural(values[i], role, what)
    return 0


cdef bint is_number(value) except -1:
    if isinstance(value, list):
        return False
    if cnp.PyArray_Check(value):
        return cnp.PyArray_NDIM(value) == 0
    return not hasattr(value, "__len__")


cdef int refuse_overlaps(const u64* counts, const u64* offsets, int blocks, str role) except -1:
    cdef int i
    for i in range(1, blocks):
        if offsets[i] < offsets[i - 1] + counts[i - 1]:
            break
    else:
        return 0
    ordered = sorted([(offsets[i], counts[i], i) for i in range(blocks) if counts[i]])
    for (start, count, rank), (following, _, other) in zip(ordered, ordered[1:]):
        if following < start + count:
            raise ValueError(
                f"{role} has overlapping blocks: rank {rank}'s has count {count} at displacement "
                f"{start}, and rank {other}'s starts at {following}")
    return 0
