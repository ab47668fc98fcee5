"""MPI datatypes, each compiled once into axes over runs of bytes, and kept until it is freed."""

cimport cython
from libc.string cimport memcpy

from ..._transport.shm.typemap cimport MOST_AXES, Block

import numpy as np
from mpi4py import MPI

from ..._base.errors import MpiValueError
from .flatten import flatten

cnp.import_array()

cdef type Datatype = MPI.Datatype
# Of mpi4py's constants. Asking MPI about them must wait until it is running.
PREDEFINED = frozenset([id(it) for it in vars(MPI).values() if isinstance(it, Datatype)])
cdef size_t HANDLE_AT = MPI._addressof(MPI.BYTE) - id(MPI.BYTE)
cdef size_t HANDLE_BYTES = MPI._sizeof(MPI.BYTE)
cdef dict elements = {}  # by handle
cdef Element last = None
cdef size_t last_handle
cdef object key = None


@cython.final
cdef class Element:
    def __init__(self, datatype):
        cdef u64 before = 0
        self.datatype, self.size, self.extent = datatype, datatype.size, datatype.extent
        self.lower, self.span = datatype.Get_true_extent()
        axes, runs = flatten(datatype, MOST_AXES - 1)
        for count, stride in axes:
            self.axes.push_back(Axis(count, stride))
        if len(runs) == 1:
            self.shift = runs[0, 0]
        for offset, nbytes in runs.tolist():
            self.runs.push_back(Run(offset, nbytes, before))
            before += nbytes
        self.is_dense = (
            0 < self.size == self.extent and not axes and len(runs) == 1 and self.shift == 0)

    cdef void add_to(self, TypeMap typemap, u64 start, u64 count) noexcept:
        cdef Block block
        cdef size_t index
        if count == 0 or self.size == 0:
            return
        block.base, block.axis_count = <char*>(start + self.shift), self.axes.size() + 1
        for index in range(self.axes.size()):
            block.axes[index] = self.axes[index]
        block.axes[self.axes.size()] = Axis(count, self.extent)
        block.runs = self.runs.data() if self.runs.size() > 1 else <Run*>NULL
        block.run_count = self.runs.size()
        block.item_bytes = self.runs.back().before + self.runs.back().nbytes
        typemap.add(&block)
        if block.runs != NULL:
            typemap.kept = [self] if typemap.kept is None else typemap.kept
            typemap.kept.append(self)


cpdef Element element_of(datatype):
    global last, last_handle
    cdef Element element
    cdef size_t handle = 0
    if isinstance(datatype, str):
        datatype = Datatype.fromcode(datatype)
    if not isinstance(datatype, Datatype):
        raise TypeError(f"expected an MPI.Datatype or a type code, not {datatype!r}")
    memcpy(&handle, <char*><void*>datatype + HANDLE_AT, HANDLE_BYTES)
    if handle != last_handle or last is None:
        if (element := elements.get(handle)) is None:
            element = compile_datatype(datatype, handle)
        last, last_handle = element, handle
    return last


cdef Element compile_datatype(datatype, size_t handle):
    global key
    if not datatype or not handle:  # Open MPI 4 gives 0 for those that it lacks
        raise MpiValueError(
            MPI.ERR_TYPE, "the datatype is MPI.DATATYPE_NULL; it was freed, or this MPI lacks it")
    element = Element(Datatype(datatype))
    if not datatype.is_predefined:
        key = Datatype.Create_keyval(delete_fn=_forget) if key is None else key
        datatype.Set_attr(key, handle)
    return elements.setdefault(handle, element)


def _forget(datatype, key, handle):
    """MPI calls this before it gives the handle to another."""
    global last
    last = None
    elements.pop(handle, None)


def basic_type(datatype):
    """The one predefined datatype that it is made of, if there is just one."""
    if datatype.is_predefined:
        return datatype
    parts = datatype.Get_contents()[-1]
    try:
        basics = [basic_type(part) for part in parts]
    finally:
        for part in parts:
            if not part.is_predefined:
                part.Free()
    return basics[0] if basics and all([basic == basics[0] for basic in basics]) else None


def is_pointer(memory):
    """Whether it is MPI.buffer.fromaddress(address, 0), which has no bounds to check."""
    return (isinstance(memory, MPI.buffer) and memory.obj is None and not memory.nbytes
            and bool(memory.address))


cpdef int check_bounds(cnp.ndarray array, str role, Element element, long long offset,
                       u64 count) except -1:
    """Of so many elements, from `offset` bytes into the array."""
    cdef cnp.ndarray whole = array
    if count == 0 or element.size == 0:
        return 0
    # A view may serve just to say where in its array the datatype starts.
    base = (<object>array).base
    if isinstance(base, np.ndarray) and cnp.PyArray_ISONESEGMENT(<cnp.ndarray>base):
        whole = <cnp.ndarray>base
    cdef double last = <double>(count - 1) * element.extent  # which cannot overflow
    cdef double first = <double>offset + element.lower + min(last, 0.0)
    cdef double end = <double>offset + element.lower + max(last, 0.0) + element.span
    cdef double start = <char*>cnp.PyArray_DATA(array) - <char*>cnp.PyArray_DATA(whole)
    if start + first < 0 or start + end > cnp.PyArray_NBYTES(whole):
        raise ValueError(
            f"{role} has {array.nbytes} bytes, but count {count} of its datatype at byte {offset} "
            f"spans bytes {first:.0f} to {end:.0f}")
    return 0


cdef TypeMap map_of_view(cnp.ndarray view):
    """Its items in logical order, or None if it has too many axes."""
    cdef Block block
    cdef int axis, axes = cnp.PyArray_NDIM(view)
    if axes > MOST_AXES:
        return None
    block.base, block.axis_count, block.runs = <char*>cnp.PyArray_DATA(view), axes, <Run*>NULL
    block.item_bytes, block.run_count = cnp.PyArray_ITEMSIZE(view), 1
    for axis in range(axes):
        block.axes[axes - 1 - axis] = Axis(
            cnp.PyArray_DIM(view, axis), cnp.PyArray_STRIDE(view, axis))
    cdef TypeMap typemap = TypeMap.__new__(TypeMap)
    typemap.add(&block)
    return typemap
