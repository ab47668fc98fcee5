# The executor's steps for a call that takes the combining tree.

from ..._base.native cimport (
    Condition, Cursor, holds, kArrive, kAwait, kDepart, kReduce, kSend, u64)
from ..._transport.contract cimport BLOCKED, Progress
from ..._transport.shm.copy cimport copy_bytes
from ..call.arguments cimport Arguments
from ..call.fingerprint cimport mix
from ..call.operation cimport BCAST, EAGER, STAGED, Call, is_reduction
from ..collective.fifo cimport BODY, DONE, UNMAPPABLE, WAITING, Outcome
from ..runtime.executor cimport rewind
from .combining_tree cimport packed_operand
from .control_block cimport Places, header_of, inline_block, post
from .executor cimport ShmExecutor
from .patterns cimport plan_headers
from .planner cimport SEND_MAPPED, make_offer, plan_body
from .reduction_plans cimport REACHABLE, plan_reduction, reduction_offer
from .tree_plans cimport (
    is_packed, is_worth_granting, plan_tree_body, plan_tree_handshake, tree_route)


cdef inline void bind_inline_blocks(ShmExecutor executor) noexcept nogil:
    cdef const Call* call = executor.call
    cdef bint packed = is_packed(call, &executor.can, executor.offer)
    cdef int peer
    for peer in range(call.size):
        if peer != call.rank:
            executor.team.links[peer].base[kSend] = <u64>(
                packed_operand(executor.tree, peer, call.total) if packed
                else inline_block(header_of(executor.control, peer), call.total))
            executor.team.links[peer].unmapped = 0


cdef inline Progress advance_on_tree(ShmExecutor executor) noexcept nogil:
    """Take the plan through its barriers. `cursor.partial` marks the last rank to arrive."""
    cdef Cursor* cursor = &executor.cursor
    cdef Progress progress
    while (progress := executor.team.transport.advance(&executor.plan, cursor)) == BLOCKED:
        if executor.plan.steps[cursor.index].kind == kArrive:
            cursor.partial = executor.tree.arrive(executor.token)
            cursor.index += 1
            if executor.plan.steps[cursor.index].kind == kDepart:
                continue
            if cursor.partial and executor.tree.is_unanimous(executor.token, executor.tree.total):
                bind_inline_blocks(executor)
                continue
            while executor.plan.steps[cursor.index].kind != kDepart:
                cursor.index += 1
        if cursor.partial:
            executor.tree.let_go()
            cursor.partial = False
        executor.need = Condition(&executor.tree.release.number, executor.tree.number)
        if not holds(executor.need):
            executor.bell = executor.tree.bell
            return BLOCKED
        cursor.index += 1
    return progress


cdef inline void open_on_tree(ShmExecutor executor, Arguments arguments) noexcept nogil:
    cdef const Call* call = executor.call
    cdef bint reduces = is_reduction(call.operation)
    cdef Places places = executor.places_of(arguments, call.total >= executor.can.direct_bytes and (
        not reduces or is_worth_granting(call, &executor.can)))
    if reduces:
        executor.offer = reduction_offer(call, &executor.can, places.send != 0, places.recv != 0)
    else:
        executor.offer = make_offer(call, &executor.can, places.send != 0, places.recv != 0)
        executor.offer |= executor.typed
    places = executor.granted(arguments, places)
    plan_tree_handshake(&executor.plan, call, &executor.can, executor.offer)
    rewind(executor)
    executor.token = mix(call.signature, executor.offer * reduces)
    if call.signature != arguments.wanted and not reduces:  # then it must read the root's
        executor.token = mix(executor.token, call.rank + 1)
    if (executor.offer & (REACHABLE | SEND_MAPPED) == REACHABLE and call.rank == call.root
            and not executor.autotuner.takes_second_route(call)):
        executor.offer &= ~REACHABLE
    executor.unchecked = 0
    if <int>executor.handshake.count != call.size:
        plan_headers(&executor.handshake, call, 0, False, False, 0)
    post(executor.control, call, executor.offer, places, <char*>arguments.send.address,
         executor.plan.steps[0].bytes)
    executor.token = mix(executor.token, executor.control.digest)
    if is_packed(call, &executor.can, executor.offer):
        copy_bytes(packed_operand(executor.tree, call.rank, call.total),
                   <char*>arguments.send.address, call.total)


cdef inline Outcome meet_on_tree(ShmExecutor executor) noexcept nogil:
    cdef const Call* call = executor.call
    if advance_on_tree(executor) == BLOCKED:
        return WAITING
    executor.is_on_tree = executor.tree.is_unanimous(executor.token, executor.tree.release.total)
    if executor.is_on_tree:
        if executor.plan.steps[executor.plan.count - 1].kind == kAwait:
            executor.common &= header_of(executor.control, call.root).offer
    elif is_reduction(call.operation):
        plan_reduction(&executor.plan, call, &executor.can, EAGER)
    else:
        plan_body(&executor.plan, call, &executor.can, EAGER)
    return DONE


cdef inline Outcome begin_on_tree(ShmExecutor executor) noexcept nogil:
    cdef const Call* call = executor.call
    executor.route = tree_route(call, executor.common)
    if call.total == 0:
        return executor.complete()
    executor.phase = BODY
    plan_tree_body(&executor.plan, call, &executor.can, executor.common)
    rewind(executor)
    if executor.route == EAGER:
        if executor.plan.count and executor.plan.steps[0].kind == kReduce:
            bind_inline_blocks(executor)
    elif executor.route == STAGED or (call.operation == BCAST and call.rank == call.root):
        pass
    elif not (executor.bind_region(call.root, kSend) if call.operation == BCAST
              else executor.bind_operands()):
        return UNMAPPABLE
    return DONE
