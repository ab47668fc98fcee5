# Helpers that write a plan. The caller provides room for its steps.

from ..._base.native cimport Plan, Step, kBySize, kNoSignal, kWhole, u32, u64, u8


cdef inline void begin(Plan* plan, u64 footprint) noexcept nogil:
    plan.count = 0
    plan.rounds = 1
    plan.depth = 1
    plan.chunk = kWhole
    plan.footprint = footprint
    plan.stores = kBySize


cdef inline Step* add(Plan* plan, u8 kind, int peer, int signal) noexcept nogil:
    """Append a step that runs once, in the first round."""
    cdef Step* step = &plan.steps[plan.count]
    plan.count += 1
    step[0] = Step(kind=kind, source=0, target=0, peer=peer, signal=signal, first=0, pieces=1,
                   source_offset=0, target_offset=0, bytes=0)
    return step


cdef inline Step* add_copy(Plan* plan, u8 kind, int peer, u8 source, u64 source_offset, u8 target,
                           u64 target_offset, u64 nbytes) noexcept nogil:
    cdef Step* step = add(plan, kind, peer, kNoSignal)
    step.source = source
    step.source_offset = source_offset
    step.target = target
    step.target_offset = target_offset
    step.bytes = nbytes
    return step


cdef inline void repeat(Plan* plan, Step* step, u32 first, u32 pieces) noexcept nogil:
    """Make a step run in `pieces` rounds, from round `first`."""
    step.first = first
    step.pieces = pieces
    plan.rounds = max(plan.rounds, first + pieces)


cdef inline u32 pieces_of(const Plan* plan, u64 nbytes) noexcept nogil:
    return 1 if nbytes <= plan.chunk else (nbytes - 1) // plan.chunk + 1


cdef inline u32 refills(const Plan* plan, u64 nbytes) noexcept nogil:
    """How many pieces go into a slot that an earlier one has used."""
    return max(pieces_of(plan, nbytes), plan.depth) - plan.depth


cdef inline void repeat_copy(Plan* plan, Step* step, u32 first) noexcept nogil:
    repeat(plan, step, first, pieces_of(plan, step.bytes))
