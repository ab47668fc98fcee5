"""Makes element [i, j] of a block land in [i, j], where Fortran order is involved.

Bytes move in memory order, as in mpi4py. That is wrong in two cases. The blocks of an array in that
order may be its rows, which are no runs of bytes: it is then copied into C order. And a block's two
ends may have one shape but different orders: one of them is then turned, by a rank that has both
before the call, and otherwise by the receiver after it.
"""

from functools import partial
from math import prod

from .buffers cimport READ, UPDATE
from .signatures cimport FIXED_FORTRAN, ORDER, TRANSPOSED, fit_of

import numpy as np

cnp.import_array()


cdef int reconcile(Buffer leader, Access leaders_access, Buffer other, Access others_access,
                   bint by_rows) except -1:
    """Two signed buffers of one rank, either of which may be empty. `other` follows the order of
    the leader's blocks, if it is a single block."""
    cdef bint cuts_leader = is_cut_across(leader, other, by_rows)
    if is_cut_across(other, leader, by_rows):
        other.turn(others_access)
    if cuts_leader:
        leader.turn(leaders_access)
    sign_blocks(leader, other, by_rows)
    sign_blocks(other, leader, by_rows)
    if other.blocks == 1 and fit_of(other.signature, leader.signature) == TRANSPOSED:
        other.turn(others_access)
        sign(other, by_rows)
    return 0


cdef tuple shape_of(Buffer buffer):
    return () if buffer.nbytes == 0 and buffer.owner is None or buffer.is_shapeless else (
        buffer.owner.shape)


cdef tuple squeezed(tuple shape):
    return tuple([length for length in shape if length != 1])


cdef object cut(Buffer buffer, int axis):
    """The shape of equal blocks from the first long axis, or with -1 the last. None if the axis
    does not divide."""
    shape = list(squeezed(shape_of(buffer)))
    if not shape or shape[axis] % buffer.blocks:
        return None
    shape[axis] //= buffer.blocks
    return squeezed(tuple(shape))


cdef bint has_whole(Buffer buffer, tuple unit) except -1:
    """Whether each block of a v-form is a whole number of such slices."""
    cdef u64 nbytes = prod(unit) * buffer.owner.itemsize
    cdef int rank
    for rank in range(buffer.blocks):
        if buffer.counts[rank] and (buffer.counts[rank] % nbytes or buffer.offsets[rank] % nbytes):
            return False
    return True


cdef bint has_only(Buffer buffer, u64 nbytes) noexcept:
    cdef int rank
    for rank in range(buffer.blocks):
        if buffer.counts[rank] != nbytes:
            return False
    return True


cdef bint is_cut_across(Buffer whole, Buffer other, bint by_rows) except -1:
    """Whether it is in Fortran order, and the other end shows its blocks to be rows. Where they
    could as well be columns they are those, as in mpi4py, unless the other end is in C order."""
    if whole.blocks == 1 or not is_fortran(whole):
        return False
    ours, theirs = shape_of(whole), shape_of(other)
    cdef bint is_flat = len(theirs) == 1  # so it may hold any number of whole columns
    cdef bint favours_rows = (len(squeezed(theirs)) > 1 and not is_fortran(other)) or (
        theirs == (1, *ours[1:]))
    if by_rows:  # all ranks of an Allgatherv must find the same
        if is_one_block(whole):
            return False
        fits_rows = has_whole(whole, ours[1:]) and (ours[1:] == theirs[1:] or (
            ours[1:] == theirs and (len(theirs) > 1 or has_only(whole, other.nbytes))))
        fits_columns = has_whole(whole, ours[:-1]) and (
            is_flat or ours[:-1] in (theirs[:-1], theirs))
    else:
        rows, columns = cut(whole, 0), cut(whole, -1)
        fits_rows = rows is not None and rows == cut(other, 0)
        fits_columns = columns is not None and (
            is_flat or columns == cut(other, 0 if favours_rows else -1))
    return fits_rows and (favours_rows or not fits_columns)


cdef int sign_blocks(Buffer buffer, Buffer other, bint by_rows) except -1:
    """Like `sign`, for blocks that may be columns, or may have an axis fewer."""
    sign(buffer, by_rows)
    if buffer.blocks == 1 or not buffer.nbytes or buffer.is_shapeless:
        return 0
    cdef u32 layout = <u32>buffer.signature
    ours, theirs = shape_of(buffer), shape_of(other)
    if not is_fortran(buffer):
        if by_rows and other.blocks == 1 and len(theirs) > 1 and ours[1:] == theirs:
            layout = layout_of(<cnp.ndarray>buffer.owner[0], 1, True, &buffer.rest)
    elif by_rows:
        if not is_one_block(buffer):
            layout |= FIXED_FORTRAN
    elif (columns := cut(buffer, -1)) is not None:
        block = buffer.owner.ravel("F")[:prod(columns)].reshape(columns, order="F")
        layout = layout_of(<cnp.ndarray>block, 1, False, &buffer.rest)
    elif layout:
        layout |= FIXED_FORTRAN
    buffer.signature = buffer.signature >> 32 << 32 | layout
    return 0


cdef bint is_one_block(Buffer buffer) noexcept:
    cdef int rank
    for rank in range(buffer.blocks):
        if buffer.counts[rank] == buffer.nbytes:
            return True
    return False


cdef int make_room_by_rows(Buffer send, Buffer recv) except -1:
    """Equal blocks are shorter than the room for them. If that is in rows, it needs C order."""
    sent, room = shape_of(send), shape_of(recv)
    if min(len(sent), len(room)) < 2 or sent[-1] != room[-1]:
        return False
    if sent[:-1] == room[:-1] and is_fortran(send) and is_fortran(recv):
        return False  # they are columns, with room for more
    if is_fortran(send):
        send.turn(READ)
    if is_fortran(recv):
        recv.turn(UPDATE)
    return True


cdef int turn_back(Buffer buffer, u64 offset, u64 nbytes, u64 sent, u64 wanted) except -1:
    """A block that it receives in host memory comes in the other order, or else is only the first
    rows of an array in Fortran order. The last two are signatures."""
    itemsize, *rest = buffer.rest
    if nbytes % (itemsize * prod(rest)):
        return 0
    kind = "u" if itemsize in (1, 2, 4, 8) else "V"  # which NumPy copies faster
    room = buffer.as_bytes()[offset:offset + nbytes if buffer.blocks > 1 else None]
    items = room.view(f"{kind}{itemsize}")
    ours, theirs = ["C" if it & ORDER == C_ORDER else "F" for it in (wanted, sent)]
    came = items[:nbytes // itemsize].reshape(-1, *rest, order=theirs)
    return buffer.add_copy(
        partial(np.copyto, items.reshape(-1, *rest, order=ours)[:len(came)], came))
