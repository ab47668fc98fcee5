"""Runs a plan's kReduce and kStore steps on the CPU, whichever transport moves the bytes."""

from .._base.native cimport kReduce, kStore, piece_bytes, piece_of
from .._base.reduction cimport LocalReduce, element_bytes
from .shm.copy cimport streams
from .shm.reduce cimport reduce


cdef extern from "<alloca.h>" nogil:
    void* alloca(size_t nbytes) noexcept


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
