"""The one gateway for buffers: whatever mpi4py takes, and more, becomes a run of bytes.

Contiguous memory is used where it is. Scattered memory has a typemap, by which this rank's copies
pack and unpack it, or else is packed into a private array. So no peer needs to know its layout.
"""

from functools import partial
from operator import index

cimport cython
cimport numpy as cnp

from .buffer_specs cimport is_number, natural, read_numbers, refuse_overlaps, split, split_typed
from .datatypes cimport check_bounds, element_of, map_of_view
from .gpu_views cimport view_known_array

import numpy as np
from mpi4py import MPI

from . import gpu_packing as packing
from .datatypes import is_pointer
from .foreign import as_array, may_hide_fields
from .gpu_views import GpuView

cnp.import_array()

cdef type Datatype = MPI.Datatype
cdef object BYTE = MPI.BYTE, BOTTOM = MPI.BOTTOM


def bytes_of(packed):
    """A row of bytes for each item of a private copy."""
    return packed.ravel().view(f"V{packed.itemsize}").view(np.uint8).reshape(-1, packed.itemsize)


def copy_changes(view, packed, before):
    """Other calls may be receiving into the parts of the view that this one does not name."""
    changed = (bytes_of(packed) != before).any(axis=1)
    np.copyto(view, packed, where=changed.reshape(packed.shape))


def unpack(TypeMap typemap not None, cnp.ndarray packed not None, owner):
    cdef char* start = <char*>cnp.PyArray_DATA(packed)
    with nogil:
        typemap.move(0, typemap.nbytes, start, True)


cdef inline bint is_plain_type(datatype) except -1:
    if not isinstance(datatype, (Datatype, str)):
        return True  # its memory may be wrong too, which is the better error
    return element_of(datatype).is_dense


@cython.final
cdef class Buffer:
    """Holds one argument for the length of a call. It is reused, so that calls allocate nothing."""

    cdef int take_message(self, message, Access access, int blocks) except -1:
        memory, count, displacement, datatype = split(message, self.role, False)
        if count is None and displacement is None and datatype is None:
            return self.take_memory(memory, access, True)
        self.take_memory(memory, READ if access == READ else PART, is_plain_type(datatype))
        cdef Element element = self.resolve(memory, datatype)
        cdef u64 skipped = 0, entries, size = self.itemsize
        if displacement is not None:
            skipped = natural(displacement, self.role, "displacement")
        if count is None:
            entries = self.entries(size, skipped, blocks)
        else:
            entries = natural(count, self.role, "count")
        if element is not None:
            whole = [(element, <object>skipped * element.extent, <object>entries * blocks)]
            self.take_elements(memory, whole, access, NULL)
            self.itemsize = element.size
            return 0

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
        self.take_memory(memory, READ if access == READ else PART, is_plain_type(datatype))
        cdef Element element = self.resolve(memory, datatype)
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
            typed = [(element, <object>offsets[i] * element.extent, counts[i])
                     for i in range(blocks)]
            self.take_elements(memory, typed, access, offsets)
            for i in range(blocks):
                counts[i] *= <u64>element.size
            self.itemsize = element.size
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

    cdef int take_typed_blocks(self, message, Access access, int blocks, u64* counts,
                               u64* offsets) except -1:
        """Likewise with a datatype for each rank too."""
        memory, sizes, places, datatypes = split_typed(message, self.role, blocks)
        cdef Element element
        cdef int i
        self.blocks, self.counts, self.offsets = blocks, counts, offsets
        self.take_memory(memory, READ if access == READ else PART)
        read_numbers(sizes, counts, blocks, self.role, "count")
        typed = []
        for i in range(blocks):
            element = element_of(datatypes[i] if counts[i] else BYTE)
            typed.append((element, index(places[i]), counts[i]))
            counts[i] *= <u64>element.size
        self.is_untyped = True
        self.take_elements(memory, typed, access, offsets)
        return 0 if access == READ else refuse_overlaps(counts, offsets, blocks, self.role)

    cdef Element resolve(self, memory, datatype):
        """Make `itemsize` the datatype's extent. Returns its Element if that is no run of bytes."""
        if datatype is None:
            return None
        self.is_untyped = True
        self.is_shapeless = datatype is BYTE and self.itemsize != 1
        cdef Element element = element_of(datatype)
        self.itemsize = max(element.extent, 0)
        if not self.nbytes and is_pointer(memory):
            return element
        if element.is_dense or (self.keeps_padding and self.nbytes % self.itemsize == 0):
            return None
        return element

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

    cdef int take_memory(self, memory, Access access, bint may_map=False) except -1:
        """Take the whole of an array, or of anything that can be viewed as one."""
        viewed = memory if cnp.PyArray_Check(memory) else view_known_array(
            memory, self.role, self.order)
        cdef cnp.ndarray array = <cnp.ndarray>(
            as_array(memory, self.role, self.order) if viewed is None else viewed)
        self.on_gpu = type(array) is GpuView
        if holds_references(cnp.PyArray_DESCR(array)):
            raise TypeError(
                f"{self.role} has dtype {array.dtype}, whose items are references; convert it to "
                "a fixed-size dtype, or use the lower-case methods, which pickle")
        if access != READ and not cnp.PyArray_ISWRITEABLE(array):
            raise BufferError(f"{self.role} is read-only, but the call writes to it; pass a copy")
        cdef bint hides_fields = (
            access != READ and cnp.PyArray_TYPE(array) == cnp.NPY_VOID and not self.on_gpu
            and cnp.PyArray_BASE(array) != NULL and may_hide_fields(array))
        if cnp.PyArray_ISONESEGMENT(array):
            if hides_fields:
                array = self.pack_view(array, access, "F" if array.flags.f_contiguous else "C")
        elif (may_map and self.maps and not (self.on_gpu or hides_fields)
              and (typemap := map_of_view(array)) is not None):
            point_at(self, array)
            return self.take_map(typemap, access)
        else:
            array = self.pack_view(array, access, "C")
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
        order = "C" if self.owner.flags.fnc else "F"
        self.owner, self.typemap = self.pack_view(self.owner, access, order), None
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

    cdef int take_elements(self, memory, list blocks, Access access, u64* offsets) except -1:
        """Each of `blocks` has an Element, an offset in bytes and a count. `offsets` gets where
        their bytes then are."""
        cdef TypeMap typemap = TypeMap.__new__(TypeMap)
        cdef Element element
        cdef long long offset
        cdef u64 count, start = self.address, position = 0
        cdef int i = 0, run = 0
        cdef bint is_bounded = self.nbytes or not (memory is BOTTOM or is_pointer(memory))
        if not is_bounded:
            start = 0 if memory is BOTTOM else memory.address
        self.is_shapeless = True
        for element, offset, count in blocks:
            if not self.on_gpu:
                if is_bounded:
                    check_bounds(<cnp.ndarray>self.owner, self.role, element, offset, count)
                element.add_to(typemap, start + offset, count)
            if offsets != NULL:
                offsets[i], position, i = position, position + count * element.size, i + 1
        if self.on_gpu:
            packed, copies = packing.pack_elements(
                self.owner, self.role, blocks, self.order, access != WRITE, access != READ)
            self.copies, self.is_private = [*copies, *(self.copies or ())] or None, True
            point_at(self, packed)
        elif is_bounded and typemap.is_in_runs() and (offsets != NULL or typemap.blocks.size() < 2):
            self.address, self.nbytes = typemap.low, typemap.high - typemap.low
            for i in range(len(blocks) if offsets != NULL else 0):
                element, _, count = blocks[i]
                if count and element.size:
                    offsets[i], run = <u64>typemap.blocks[run].base - typemap.low, run + 1
        else:
            self.nbytes = typemap.nbytes
            self.take_map(typemap, access)
        return 0

    cdef int take_map(self, TypeMap typemap, Access access) except -1:
        self.typemap, self.access = typemap, access
        if not (self.maps and typemap.register()):
            self.address = 0
            return self.pack_map()
        self.address = typemap.address
        return 0

    cdef int pack_map(self) except -1:
        """Replace the typemap by a private copy."""
        cdef TypeMap typemap = self.typemap
        cdef cnp.ndarray packed = np.empty(typemap.nbytes, np.uint8)
        cdef char* start = <char*>cnp.PyArray_DATA(packed)
        cdef u64 skipped = self.address - typemap.address
        if self.access != WRITE or typemap.address:  # which may have been written to since
            with nogil:
                typemap.move(0, typemap.nbytes, start, False)
        if self.access != READ:
            self.add_copy(partial(unpack, typemap, packed, self.owner))
        if not self.is_shapeless and (owner := self.owner).nbytes == typemap.nbytes:
            packed = packed.view(owner.dtype).reshape(owner.shape)
        self.owner, self.typemap, self.is_private = packed, None, True
        self.address = <u64>start + skipped
        return 0

    cdef int add_copy(self, copy) except -1:
        self.copies = [copy, *(self.copies or ())]
        return 0

    cdef object as_bytes(self):
        """The bytes as a flat array, which keeps them alive."""
        cdef cnp.npy_intp length = self.nbytes
        if self.typemap is not None:
            self.pack_map()
        array = cnp.PyArray_SimpleNewFromData(1, &length, cnp.NPY_UINT8, <void*>self.address)
        if self.owner is not None:
            cnp.set_array_base(array, self.owner)
        return array

    cdef void share(self, Buffer other) noexcept:
        """Read the bytes that `other` will be written over."""
        self.address, self.nbytes, self.itemsize = other.address, other.nbytes, other.itemsize
        self.owner, self.on_gpu, self.typemap = other.owner, other.on_gpu, other.typemap
        self.access = READ

    cdef int make_private(self) except -1:
        """Replace a source by a copy, because the call will write over it."""
        self.is_private = True
        if self.on_gpu:
            point_at(self, packing.duplicate(self.owner, self.address, self.nbytes, self.order))
        elif self.typemap is not None:
            self.pack_map()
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
            self.on_gpu = self.is_private = True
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
