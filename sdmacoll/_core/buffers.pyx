"""The one gateway for buffers: whatever mpi4py takes, and more, becomes a run of bytes.

Contiguous memory is used where it is. Anything else is packed into a private array, so no peer
needs to know how this rank's data is laid out.
"""

from functools import partial

cimport cython
cimport numpy as cnp
from cpython.number cimport PyIndex_Check

import numpy as np
from mpi4py import MPI

from .datatypes import PREDEFINED, Packing, element_of, is_pointer
from .foreign import as_array, may_hide_fields
from .gpu import packing
from .gpu.views import GpuView

cnp.import_array()

cdef type Datatype = MPI.Datatype
cdef object BYTE = MPI.BYTE
cdef dict dense_sizes = {}  # bytes in each gapless predefined datatype met so far, by identity


def bytes_of(packed):
    """A row of bytes for each item of a private copy."""
    return packed.ravel().view(f"V{packed.itemsize}").view(np.uint8).reshape(-1, packed.itemsize)


def copy_changes(view, packed, before):
    """Other calls may be receiving into the parts of the view that this one does not name."""
    changed = (bytes_of(packed) != before).any(axis=1)
    np.copyto(view, packed, where=changed.reshape(packed.shape))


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


cdef int read_numbers(values, u64* numbers, int blocks, str role, str what) except -1:
    cdef int i
    if cnp.PyArray_Check(values):
        values = values.tolist()
    if len(values) != blocks:
        raise ValueError(
            f"{role} has {len(values)} {what}s, but needs one for each of the {blocks} ranks")
    for i in range(blocks):
        numbers[i] = natural(values[i], role, what)
    return 0


cdef inline bint is_number(value) except -1:
    if isinstance(value, list):
        return False
    if cnp.PyArray_Check(value):
        return cnp.PyArray_NDIM(value) == 0
    return not hasattr(value, "__len__")


@cython.final
cdef class Buffer:
    """Holds one argument for the length of a call. It is reused, so that calls allocate nothing."""

    cdef int take_message(self, message, Access access, int blocks) except -1:
        memory, count, displacement, datatype = split(message, self.role, False)
        if count is None and displacement is None and datatype is None:
            return self.take_memory(memory, access)
        self.take_memory(memory, READ if access == READ else PART)
        element = self.resolve(memory, datatype)
        cdef u64 skipped = 0, entries, size = self.itemsize
        if displacement is not None:
            skipped = natural(displacement, self.role, "displacement")
        if count is None:
            entries = self.entries(size, skipped, blocks)
        else:
            entries = natural(count, self.role, "count")
        if element is not None:
            whole = [(skipped, <object>entries * blocks)]
            return self.take_packed(memory, element, whole, access)

        cdef u64 room = self.nbytes // size if size else 0
        if skipped > room or entries > (room - skipped) // blocks:
            raise ValueError(
                f"{self.role} holds {room} entries of {size} bytes, but its count and displacement "
                f"need {skipped + <object>entries * blocks}")
        if entries * blocks != room:
            self.is_shapeless = True
        else:
            self.overreaches = False
        self.address += skipped * size
        self.nbytes = entries * blocks * size
        return 0

    cdef int take_blocks(self, message, Access access, int blocks, u64* counts,
                         u64* offsets) except -1:
        """Take a message with a count and displacement for each rank, and give them in bytes."""
        memory, sizes, displacements, datatype = split(message, self.role, True)
        self.blocks, self.counts, self.offsets = blocks, counts, offsets
        self.take_memory(memory, READ if access == READ else PART)
        element = self.resolve(memory, datatype)
        cdef u64 size = self.itemsize, total, room
        cdef int i

        if sizes is None:  # as evenly as possible
            total = self.entries(size, 0, 1)
            for i in range(blocks):
                counts[i] = total // blocks + (<u64>i < total % blocks)
        else:
            if is_number(sizes):
                sizes = [sizes] * blocks
            read_numbers(sizes, counts, blocks, self.role, "count")
        if displacements is None:
            for i in range(blocks):
                offsets[i] = offsets[i - 1] + counts[i - 1] if i else 0
        else:
            if is_number(displacements):
                displacements = [displacements * i for i in range(blocks)]
            read_numbers(displacements, offsets, blocks, self.role, "displacement")
            if access != READ:
                refuse_overlaps(counts, offsets, blocks, self.role)

        if element is not None:
            self.take_packed(
                memory, element, [(offsets[i], counts[i]) for i in range(blocks)], access)
            for i in range(blocks):
                counts[i] *= <u64>element.size
                offsets[i] = offsets[i - 1] + counts[i - 1] if i else 0
            return 0
        room, total = self.nbytes // size if size else 0, 0
        for i in range(blocks):
            if counts[i] and (counts[i] > room or offsets[i] > room - counts[i]):
                raise ValueError(
                    f"{self.role} holds {room} entries of {size} bytes, but rank {i}'s block has "
                    f"count {counts[i]} at displacement {offsets[i]}")
            counts[i] *= size
            offsets[i] *= size
            total += counts[i]
        self.overreaches &= total != self.nbytes
        return 0

    cdef object resolve(self, memory, datatype):
        """Make `itemsize` the datatype's extent. Returns its Element if it must be packed."""
        if datatype is None:
            return None
        self.is_untyped = True
        self.is_shapeless = datatype is BYTE and self.itemsize != 1
        cdef bint bounded = self.nbytes or not is_pointer(memory)
        self.itemsize = dense_sizes.get(id(datatype), 0)
        if self.itemsize and bounded:
            return None
        element = element_of(datatype)
        if element.is_dense and id(datatype) in PREDEFINED:
            dense_sizes[id(datatype)] = element.size
        self.itemsize = max(element.extent, 0)
        return None if element.is_dense and bounded else element

    cdef u64 entries(self, u64 extent, u64 skipped, int blocks) except? 0:
        """The count that a message without one implies."""
        if self.nbytes == 0:
            return 0
        if extent == 0 or self.nbytes % extent:
            raise ValueError(
                f"{self.role} has {self.nbytes} bytes, which is no multiple of its datatype's "
                f"extent, {extent}; give a count")
        cdef u64 entries = self.nbytes // extent - min(skipped, self.nbytes // extent)
        if entries % blocks:
            raise ValueError(
                f"{self.role} has {entries} entries, which do not divide among {blocks} ranks")
        return entries // blocks

    cdef int take_memory(self, memory, Access access) except -1:
        """Take the whole of an array, or of anything that can be viewed as one."""
        cdef cnp.ndarray array = <cnp.ndarray>(
            memory if cnp.PyArray_Check(memory) else as_array(memory, self.role, self.order))
        self.on_gpu = type(array) is GpuView
        if holds_references(cnp.PyArray_DESCR(array)):
            raise TypeError(
                f"{self.role} has dtype {array.dtype}, whose items are references; convert it to "
                "a fixed-size dtype, or use the lower-case methods, which pickle")
        if access != READ and not cnp.PyArray_ISWRITEABLE(array):
            raise BufferError(f"{self.role} is read-only, but the call writes to it; pass a copy")
        if not cnp.PyArray_ISONESEGMENT(array):
            array = self.pack_view(array, access, "C")
        elif (access != READ and cnp.PyArray_TYPE(array) == cnp.NPY_VOID and not self.on_gpu
              and may_hide_fields(array)):
            array = self.pack_view(array, access, "F" if array.flags.f_contiguous else "C")
        point_at(self, array)
        return 0

    cdef cnp.ndarray pack_view(self, cnp.ndarray view, Access access, str order):
        """A private copy, which is delivered to the view if it is written."""
        self.is_private = True
        if order == "F":
            return self.pack_view(view.T, access, "C").T
        if self.on_gpu:
            packed, copies = packing.pack_view(view, self.order, access != WRITE, access != READ)
            self.copies = [*copies, *(self.copies or ())] or None
            self.overreaches |= access == PART
            return packed
        view = np.asarray(view)
        allocate = np.zeros if view.dtype.names else np.empty  # copies leave padding unset
        packed = allocate((<object>view).shape, view.dtype)
        if access != WRITE:
            np.copyto(packed, view)
        if access == PART:
            self.add_copy(partial(copy_changes, view, packed, bytes_of(packed).copy()))
        elif access != READ:
            self.add_copy(partial(np.copyto, view, packed))
        return packed

    cdef int turn(self, Access access) except -1:
        """Replace it by a copy in the other order."""
        order = "F" if self.owner.flags.c_contiguous else "C"
        self.owner = self.pack_view(self.owner, access, order)
        self.address = <u64>cnp.PyArray_DATA(<cnp.ndarray>self.owner)
        return 0

    cdef int narrow_blocks(self, u64 nbytes) except -1:
        """Receive only so much of each of its equal blocks. It was taken for an UPDATE."""
        starts = self.as_bytes().reshape(self.blocks, -1)[:, :nbytes]
        if not starts.flags.c_contiguous:
            starts = self.pack_view(starts.view(GpuView) if self.on_gpu else starts, WRITE, "C")
        self.owner, self.nbytes = starts, self.blocks * nbytes
        self.address = <u64>cnp.PyArray_DATA(<cnp.ndarray>starts)
        self.is_untyped = self.is_shapeless = True
        return 0

    cdef int take_packed(self, memory, element, list blocks, Access access) except -1:
        if self.on_gpu:
            packed, copies = packing.pack_elements(
                self.owner, self.role, element, blocks, self.order, access != WRITE, access != READ)
            self.copies = [*copies, *(self.copies or ())] or None
        else:
            on_host = Packing(self.role, memory, self.owner, element, blocks)
            packed = on_host.packed
            if access != WRITE:
                on_host.pack()
            if access != READ:
                on_host.outlive_datatype()
                self.add_copy(on_host.unpack)
        point_at(self, packed)
        self.itemsize = element.size
        self.is_shapeless = self.is_private = True
        return 0

    cdef int add_copy(self, copy) except -1:
        self.copies = [copy, *(self.copies or ())]
        return 0

    cdef object as_bytes(self):
        """The bytes as a flat array, which keeps them alive."""
        cdef cnp.npy_intp length = self.nbytes
        array = cnp.PyArray_SimpleNewFromData(1, &length, cnp.NPY_UINT8, <void*>self.address)
        if self.owner is not None:
            cnp.set_array_base(array, self.owner)
        return array

    cdef void share(self, Buffer other) noexcept:
        """Read the bytes that `other` will be written over."""
        self.address, self.nbytes, self.itemsize = other.address, other.nbytes, other.itemsize
        self.owner, self.on_gpu = other.owner, other.on_gpu

    cdef int make_private(self) except -1:
        """Replace a source by a copy, because the call will write over it."""
        self.is_private = True
        if self.on_gpu:
            point_at(self, packing.duplicate(self.owner, self.address, self.nbytes, self.order))
        else:
            point_at(self, self.as_bytes().copy())
        return 0

    cdef int move_to_host(self, Access access) except -1:
        """Replace GPU memory by a copy, for a path that only the host can take."""
        if self.on_gpu:
            copy, back = packing.to_host(
                self.owner, self.address, self.nbytes, self.order, access != WRITE)
            point_at(self, copy)
            self.on_gpu, self.is_private = False, True
            if access != READ:
                self.add_copy(back)
        return 0

    cdef int move_to_gpu(self, Access access) except -1:
        if not self.on_gpu:
            copy, back = packing.to_gpu(self.as_bytes(), self.order, access != WRITE)
            point_at(self, copy)
            self.on_gpu = True
            if access != READ:
                self.add_copy(back)
        return 0

    cdef int deliver(self) except -1:
        """Finish a receive."""
        if self.copies is not None:
            while self.copies:
                self.copies[0]()
                del self.copies[0]
        return 0

    cdef int refuse_overreach(self) except -1:
        """For a nonblocking call, beside which another may be writing the rest of the view."""
        if self.overreaches:
            raise ValueError(
                f"{self.role} names a part of a strided view in GPU memory, which a nonblocking "
                "call would write back whole; pass a slice of the view instead")
        return 0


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
