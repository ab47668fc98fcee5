"""The CPU reduce kernels. They run a plan's reductions, whichever transport moves the bytes."""

cimport numpy as cnp
from libcpp.vector cimport vector

from ..._base.native cimport kReduce, kStore, piece_bytes, piece_of, u64
from ..._base.reduction cimport (
    element_bytes, is_defined, kElementTypes, kMaxLoc, kMinLoc, kReduceOps, partial_bytes)
from .copy cimport streams
from .typemap cimport copy_typed, is_typed

cnp.import_array()


cdef extern from "reduce.h" namespace "sdmacoll" nogil:
    void native_reduce "sdmacoll::reduce"(Reduction reduction, const LocalReduce& work) noexcept
    const char* reduce_kernel_name(int index) noexcept
    void select_reduce_kernel(int index) noexcept


cdef extern from "pairs.h" namespace "sdmacoll" nogil:
    void reduce_pairs(Reduction reduction, const LocalReduce& work) noexcept

cdef extern from "<alloca.h>" nogil:
    void* alloca(size_t nbytes) noexcept

cdef enum:
    PACKED_ELEMENTS = 1024  # at a time


cdef void reduce(Reduction reduction, const LocalReduce* work) noexcept nogil:
    cdef u64 addresses = 0
    cdef int index
    for index in range(work.source_count):
        addresses |= <u64>work.sources[index]
    for index in range(work.target_count):
        addresses |= <u64>work.targets[index]
    if is_typed(addresses):
        reduce_typed(reduction, work)
    elif reduction.op < kMinLoc:
        native_reduce(reduction, work[0])
    else:
        reduce_pairs(reduction, work[0])


cdef void reduce_typed(Reduction reduction, const LocalReduce* whole) noexcept nogil:
    """Scattered sources and targets pass through the stack, a piece at a time."""
    cdef int sources = whole.source_count, count = sources + whole.target_count, index
    cdef u64 taken = partial_bytes(reduction) if whole.from_partials else element_bytes(reduction)
    cdef u64 given = partial_bytes(reduction) if whole.to_partials else element_bytes(reduction)
    cdef char** starts = <char**>alloca(2 * count * sizeof(char*))
    cdef char** pieces = starts + count
    cdef LocalReduce work = whole[0]
    cdef u64 done = 0
    work.sources, work.targets, work.streamed = <const char**>pieces, pieces + sources, 0
    for index in range(count):
        starts[index] = <char*>whole.sources[index] if index < sources else (
            whole.targets[index - sources])
        if is_typed(<u64>starts[index]):
            pieces[index] = <char*>alloca(PACKED_ELEMENTS * max(taken, given))
    while done < whole.elements:
        work.elements = min(whole.elements - done, <u64>PACKED_ELEMENTS)
        for index in range(count):
            if not is_typed(<u64>starts[index]):
                pieces[index] = starts[index] + done * (taken if index < sources else given)
            elif index < sources:
                copy_typed(pieces[index], starts[index] + done * taken, work.elements * taken)
        reduce(reduction, &work)
        for index in range(sources, count):
            if is_typed(<u64>starts[index]):
                copy_typed(starts[index] + done * given, pieces[index], work.elements * given)
        done += work.elements


cdef u32 local_reduce(
        const Plan* plan, const Step* first, u32 round, const Link* links, int rank) noexcept nogil:
    """Run the reduction that starts at `first`, in one pass. Returns how many steps it has."""
    cdef const Step* end = plan.steps + plan.count
    cdef const Step* step = first
    cdef char** places = <char**>alloca((end - first) * sizeof(char*))
    cdef char* target
    cdef int sources = 0, targets = 0, streamed = 0
    while step.kind == kReduce:
        places[sources] = <char*>piece_of(
            plan[0], step[0], round, links[step.peer], step.source, step.source_offset)
        sources += 1
        step += 1
    while step != end and step.kind == kStore:
        target = <char*>piece_of(
            plan[0], step[0], round, links[step.peer], step.target, step.target_offset)
        # A line that the reduction has just read is in our cache already.
        if (streamed == targets and streams(plan, step, rank)
                and not (step.peer < sources and places[step.peer] == target)):
            streamed += 1
        places[sources + targets] = target
        targets += 1
        step += 1
    cdef LocalReduce work = LocalReduce(
        sources=<const char**>places, targets=places + sources,
        elements=piece_bytes(plan[0], first[0], round) // element_bytes(plan.reduction),
        source_count=sources, target_count=targets, streamed=streamed, ranks=sources,
        from_partials=False, to_partials=False)
    reduce(plan.reduction, &work)
    return sources + targets


def kernels():
    """The names of the kernels that this CPU can run. The first is the default."""
    names = []
    while reduce_kernel_name(len(names)) != NULL:
        names.append(reduce_kernel_name(len(names)).decode())
    return names


def select_kernel(name):
    select_reduce_kernel(kernels().index(name))


cdef char* start_of(cnp.ndarray array, size_t nbytes) except? NULL:
    if not cnp.PyArray_ISONESEGMENT(array) or <size_t>cnp.PyArray_NBYTES(array) != nbytes:
        raise ValueError(
            f"a reduction needs {nbytes} contiguous bytes, not {array.nbytes} with strides "
            f"{(<object>array).strides}")
    return <char*>cnp.PyArray_DATA(array)


def reduce_arrays(reduction, sources, targets, *, int ranks=0, bint from_partials=False,
                  bint to_partials=False, int streamed=0):
    """Reduces the bytes of `sources`, from left to right, into each of `targets`.

    `reduction` is a pair of op and type. `ranks`, for AVG, defaults to the number of sources.
    """
    cdef Reduction how
    how.op, how.type = reduction
    if how.type >= kElementTypes or not (
            how.op in (kMinLoc, kMaxLoc) or (how.op < kReduceOps and is_defined(how))):
        raise ValueError(f"there is no kernel for the reduction {reduction}")
    sources, targets = list(sources), list(targets)
    cdef size_t taken = partial_bytes(how) if from_partials else element_bytes(how)
    cdef size_t given = partial_bytes(how) if to_partials else element_bytes(how)
    cdef size_t elements = sources[0].nbytes // taken
    cdef vector[char*] starts
    for array in sources:
        starts.push_back(start_of(array, elements * taken))
    for array in targets:
        if not array.flags.writeable:
            raise ValueError("the target of a reduction is read-only")
        starts.push_back(start_of(array, elements * given))
    cdef LocalReduce work
    work.sources, work.source_count = <const char**>starts.data(), len(sources)
    work.targets, work.target_count = starts.data() + work.source_count, len(targets)
    work.elements, work.streamed, work.ranks = elements, streamed, ranks or len(sources)
    work.from_partials, work.to_partials = from_partials, to_partials
    with nogil:
        reduce(how, &work)
