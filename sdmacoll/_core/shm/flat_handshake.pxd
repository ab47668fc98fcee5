# The executor's steps for a handshake in which ranks read each other's headers.
#
# Each `open_` posts a header, and plans the eager body while the peers' are on their way.

from libc.stdint cimport UINT32_MAX

from ..._base.native cimport Condition, Step, kSend, load_system, u32, u64
from ..._transport.shm.copy cimport copy_bytes
from ..call.arguments cimport Arguments
from ..call.operation cimport (
    ALLGATHER, EAGER, ON_HOST, Call, allows_room, block_bytes, has_own_counts, is_reduction,
    received_bytes, sent_bytes, sent_offset)
from ..collective.call_log cimport entry_of
from ..collective.fifo cimport DISAGREED, DONE, WAITING, Outcome
from .autotuning cimport STAGE_IT
from .control_block cimport (
    Header, Places, extents_after, header_of, inline_block, next_header, post, publish)
from .executor cimport ShmExecutor
from .personalized_plans cimport (
    outgoing_bytes, personalized_offer, plan_eager_personalized, plan_personalized_handshake,
    write_extents)
from .planner cimport INLINE, SEND_MAPPED, TYPED, Extents, make_offer, plan_body, plan_handshake
from .reduction_plans cimport REACHABLE, plan_reduction, plan_reduction_handshake, reduction_offer


cdef inline void try_staging(ShmExecutor executor) noexcept nogil:
    if (executor.call.rank == executor.call.root and executor.can.any_memory and executor.offer == 0
            and executor.call.largest > executor.can.inline_bytes
            and executor.autotuner.takes_second_route(executor.call)):
        executor.offer = STAGE_IT


cdef inline void open_gathering(ShmExecutor executor, Arguments arguments) noexcept nogil:
    cdef const Call* call = executor.call
    cdef Places places = executor.places_of(arguments, call.largest >= executor.can.direct_bytes)
    if call.memory_type == ON_HOST:
        executor.offer = make_offer(call, &executor.can, places.send != 0, places.recv != 0)
        executor.offer |= executor.typed
        places = executor.granted(arguments, places)
        if call.operation == ALLGATHER:
            try_staging(executor)
    else:  # the header only says which call it is
        executor.offer, places = 0, Places(0, 0)
    executor.unchecked = plan_handshake(
        &executor.handshake, call, executor.offer, executor.unchecked)
    if has_own_counts(call.operation):  # on the GPU, where only the counts are of use
        header = next_header(executor.control, call)
        publish(executor.control, header, call, executor.offer,
                write_extents(call, 0, extents_after(header)))
        return
    post(executor.control, call, executor.offer, places, <char*>arguments.send.address,
         executor.handshake.steps[0].bytes)
    if executor.offer & INLINE:
        plan_body(&executor.plan, call, &executor.can, EAGER)


cdef inline void open_reduction(ShmExecutor executor, Arguments arguments) noexcept nogil:
    cdef const Call* call = executor.call
    cdef Places places = executor.places_of(arguments, call.total >= executor.can.direct_bytes)
    executor.offer = reduction_offer(call, &executor.can, places.send != 0, places.recv != 0)
    if not executor.offer & SEND_MAPPED:
        places = Places(arguments.send.address, arguments.recv.address)
        # One rank chooses for all.
        if (executor.offer & REACHABLE and call.rank == call.root
                and not executor.autotuner.takes_second_route(call)):
            executor.offer &= ~REACHABLE
    executor.unchecked = plan_reduction_handshake(
        &executor.handshake, call, executor.offer, executor.unchecked)
    post(executor.control, call, executor.offer, places, <char*>arguments.send.address,
         executor.handshake.steps[0].bytes)
    if executor.offer & INLINE:
        plan_reduction(&executor.plan, call, &executor.can, EAGER)


cdef inline void open_personalized(ShmExecutor executor, Arguments arguments) noexcept nogil:
    cdef const Call* call = executor.call
    cdef u64 outgoing = outgoing_bytes(call), nbytes
    cdef Places places = executor.places_of(
        arguments,
        call.largest >= executor.can.direct_bytes or outgoing > executor.can.inline_bytes)
    executor.offer = personalized_offer(call, &executor.can, outgoing, places.send != 0,
                                        places.recv != 0)
    executor.offer |= executor.typed
    try_staging(executor)
    executor.unchecked = plan_personalized_handshake(
        &executor.handshake, call, executor.offer, outgoing, executor.unchecked)
    cdef Header* header = next_header(executor.control, call)
    cdef char* blocks = inline_block(header, outgoing)
    cdef u32 checksum = min(call.largest, <u64>UINT32_MAX)
    cdef int peer
    if has_own_counts(call.operation):
        checksum = write_extents(call, executor.offer, extents_after(header))
        blocks = <char*>(extents_after(header) + call.size)
    if not executor.offer & INLINE:
        header.attachment.places = executor.granted(arguments, places)
    else:
        for peer in range(call.size):
            if peer != call.rank and (nbytes := sent_bytes(call, peer)):
                copy_bytes(
                    blocks, <char*>arguments.send.address + sent_offset(call, peer), nbytes)
                blocks += nbytes
    publish(executor.control, header, call, executor.offer, checksum)
    executor.offers[call.rank] = executor.offer
    if call.largest <= executor.can.inline_bytes:
        plan_eager_personalized(&executor.plan, call)


cdef inline Outcome await_headers(ShmExecutor executor) noexcept nogil:
    """The rest of the handshake. It leaves in `common` what all the headers offer."""
    cdef const Call* call = executor.call
    cdef Header* header
    cdef int peer
    while executor.awaited < executor.handshake.count:
        peer = executor.handshake.steps[executor.awaited].peer
        header = header_of(executor.control, peer)
        if load_system(&header.sequence) < executor.control.sequence:
            executor.need = Condition(&header.sequence, executor.control.sequence)
            executor.bell = &executor.team.presences[peer].bell
            return WAITING
        if header.digest != executor.control.digest or (
                (header.signature != call.signature
                 or call.signature != (<Arguments>executor.arguments).wanted)
                and not (<Arguments>executor.arguments).accepts(peer, header.signature)):
            executor.culprit = peer
            return DISAGREED
        executor.common &= header.offer
        executor.typed |= header.offer & TYPED
        if header.offer & INLINE:
            executor.team.links[peer].base[kSend] = <u64>inline_block(
                header, call.total if is_reduction(call.operation) else block_bytes(call, peer))
            executor.team.links[peer].unmapped = 0
        executor.awaited += 1
    return DONE


cdef inline bint counts_agree(ShmExecutor executor) noexcept nogil:
    cdef const Call* call = executor.call
    cdef u32 checksum = header_of(executor.control, call.rank).checksum
    cdef const Step* step
    cdef Header* header
    cdef Extents extents
    for step in executor.handshake.steps[1:executor.handshake.count]:
        header, executor.culprit = header_of(executor.control, step.peer), step.peer
        extents = extents_after(header)[call.rank]
        checksum += header.checksum
        if not sizes_fit(executor, step.peer, extents.sent_bytes, extents.received_bytes):
            return False
    return checksum == 0 or <int>executor.handshake.count != call.size or allows_room(call)


cdef inline bint blocks_fit(ShmExecutor executor) noexcept nogil:
    """Of a Scatter on the host, whose digest leaves out their size."""
    cdef const Call* call = executor.call
    cdef const Step* step
    cdef u64 theirs
    for step in executor.handshake.steps[1:executor.handshake.count if allows_room(call) else 1]:
        theirs, executor.culprit = header_of(executor.control, step.peer).checksum, step.peer
        if theirs == UINT32_MAX:
            theirs = entry_of(executor.control, step.peer,
                              executor.control.sequence).fingerprint.own_bytes
        if not sizes_fit(executor, step.peer, theirs * (step.peer == call.root), theirs):
            return False
    return True


cdef inline bint sizes_fit(ShmExecutor executor, int peer, u64 sends, u64 expects) noexcept nogil:
    """Given the bytes that the peer sends to us, and expects from us."""
    cdef const Call* call = executor.call
    if not allows_room(call):
        return sends == received_bytes(call, peer) and expects == sent_bytes(call, peer)
    if sends < received_bytes(call, peer):
        (<Arguments>executor.arguments).shorten(peer, sends)
        plan_eager_personalized(&executor.plan, call)
    return sends == received_bytes(call, peer) and expects >= sent_bytes(call, peer)
