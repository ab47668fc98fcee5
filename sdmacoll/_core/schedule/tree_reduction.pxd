# A pipelined reduction up a binomial tree, for reductions of any size.
#
# A piece's leader on each machine collects it from the others there, and reduces it in rank order.
# These partial values go up the tree to the piece's owner, and the result to the ranks that want
# it. Owners take turns, so a long Allreduce moves what a reduce-scatter and an allgather would. Up
# to 32 KiB, partners exchange their values instead, which is recursive doubling. Its pieces are
# cut to fit the work space. On machines of many ranks they are short, so that many leaders share
# the work, and up to 32 KiB a group's operands reach their leader in one message.

from ..._base.lines cimport CACHE_LINE
from ..._base.native cimport u64
from ..._base.reduction cimport element_bytes, partial_bytes
from ..call.operation cimport ALLREDUCE, REDUCE, REDUCE_SCATTER, Call, block_offset, result_bytes
from .local_tree cimport Group, group_of, hand_round, head_of, hops_of, local, next_group
from .moves cimport add, add_copy, add_operand_receive, pass_down
from .pipeline cimport how_many, piece_for
from .schedule cimport (
    INPUT, KEPT, LOCAL_REDUCE, OPERAND, OUTPUT, RECEIVE, SEND, WORK, WORK_BYTES, Limits, Move,
    Piece, Schedule, Spot)
from .topology cimport NOBODY, Edge, Topology, edge_of, member, population, span_of


cdef enum:
    LONGEST_EXCHANGED = 32 << 10
    LEAST_COLLECTED = 16 << 10  # bytes of operands that are worth a leader of their own


cdef inline void begin_tree_reduction(Schedule schedule) noexcept nogil:
    cdef const Call* call = schedule.call
    cdef int levels = schedule.topology.levels
    cdef bint to_all = call.operation == ALLREDUCE
    cdef Limits limits = schedule.limits
    schedule.hears_all, schedule.rails = to_all, schedule.topology.rails
    if limits.group_size:
        limits.uses_all_rails = True
        limits.shortest_piece = CACHE_LINE * how_many(
            LEAST_COLLECTED, CACHE_LINE * schedule.topology.widest)
        if call.total <= LONGEST_EXCHANGED:  # so that each leader has heads of its own
            schedule.rails = min(schedule.rails, limits.group_size)
    schedule.width = element_bytes(call.reduction)
    schedule.partial_width = partial_bytes(call.reduction)
    schedule.exchanges = call.operation != REDUCE and (
        call.total <= LONGEST_EXCHANGED or (to_all and schedule.topology.machines == 2))
    schedule.depth = schedule.topology.pairs > 0 if schedule.exchanges else levels if to_all else 0
    schedule.stages = stages_of(schedule)
    # There is a slot for each step under way, for each level, and for each rank of a machine.
    schedule.piece = min(
        piece_for(&limits, call.total, schedule.rails),
        limits.work_bytes // (schedule.stages + levels + schedule.topology.widest)
        // CACHE_LINE * schedule.width // schedule.partial_width * CACHE_LINE)
    schedule.slot = how_many(min(schedule.piece, call.total), CACHE_LINE) * CACHE_LINE * (
        schedule.partial_width // schedule.width)
    schedule.pieces = how_many(call.total, schedule.piece)
    # Reduce_scatter takes its pieces from all over the input, so that owners take turns.
    schedule.stride = schedule.pieces
    if call.operation == REDUCE_SCATTER:
        schedule.stride = how_many(schedule.pieces, schedule.topology.machines)
        schedule.kept_bytes = result_bytes(call, call.rank) if call.in_place else 0
    schedule.steps = how_many(
        how_many(schedule.pieces, schedule.stride) * schedule.stride, schedule.rails)
    # A head has one set of slots, which a second step would fill while the first leaves them.
    if call.total > LONGEST_EXCHANGED or schedule.steps > 1:
        schedule.group_size = 0
        schedule.stages = stages_of(schedule)
    schedule.rounds = schedule.steps + schedule.stages


cdef inline int stages_of(Schedule schedule) noexcept nogil:
    return hops_of(schedule) + schedule.topology.levels + schedule.depth + (
        hops_of(schedule) if schedule.call.operation == ALLREDUCE else 1)


cdef inline Spot level_slot(Schedule schedule, int level) noexcept nogil:
    return Spot(WORK, (schedule.stages + level) * schedule.slot)


cdef inline Spot operand_slot(Schedule schedule, const Piece* piece, int local_rank) noexcept nogil:
    """A group's have no gaps between them."""
    return Spot(WORK, level_slot(schedule, schedule.topology.levels).offset + local_rank * (
        piece.nbytes if schedule.group_size else schedule.slot))


cdef inline u64 result_start(const Call* call, int rank) noexcept nogil:
    return 0 if call.operation == REDUCE else block_offset(call, rank)


cdef inline int rank_holding(const Call* call, u64 position) noexcept nogil:
    """Of the result of a Reduce or Reduce_scatter."""
    cdef int low = 0, high = call.size, middle
    if call.operation == REDUCE:
        return call.root
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if block_offset(call, middle) <= position else (low, middle)
    return low


cdef inline void reduce_step(Schedule schedule, u64 step, int stage) noexcept nogil:
    cdef const Call* call = schedule.call
    cdef u64 columns = (schedule.pieces - 1) // schedule.stride + 1, turn, index
    cdef Piece piece
    for piece.rail in range(schedule.rails):
        turn = step * schedule.rails + piece.rail
        index = turn % columns * schedule.stride + turn // columns
        if turn // columns >= schedule.stride or index >= schedule.pieces:
            continue
        piece.start = index * schedule.piece
        piece.nbytes = min(schedule.piece, call.total - piece.start)
        piece.sum = piece.result = Spot(WORK, step % schedule.stages * schedule.slot)
        if call.operation == ALLREDUCE:
            piece.owner = (step + piece.rail) % schedule.topology.machines
            piece.result = Spot(OUTPUT, piece.start)
        else:
            piece.owner = schedule.topology.machine_of[rank_holding(call, piece.start)]
        advance(schedule, &piece, stage)


cdef inline void advance(Schedule schedule, const Piece* piece, int stage) noexcept nogil:
    cdef int levels = schedule.topology.levels, level = stage - hops_of(schedule)
    cdef int hop = level - levels - schedule.depth  # of the result, within the machine
    if stage == 0:
        collect(schedule, piece)
    elif level < 0:
        collect_groups(schedule, piece)
    elif piece.rail == schedule.local_rank:
        if level == 0:
            reduce_machine(schedule, piece)
        elif level <= levels:
            reduce_level(schedule, piece, level - 1)
        if level < levels:
            pass_up(schedule, piece, level)
        elif hop < 0:
            pass_down(schedule, -1 - hop, piece.owner, piece.result, piece.result, piece.nbytes)
    if hop < 0:
        pass
    elif schedule.call.operation == ALLREDUCE:
        hand_round(schedule, hop, piece.rail, piece.result, piece.result, piece.nbytes, piece.start)
    else:
        deliver(schedule, piece)


cdef inline void collect(Schedule schedule, const Piece* piece) noexcept nogil:
    cdef Group group = group_of(schedule, schedule.local_rank)
    cdef int head = head_of(schedule, group, piece.rail), local_rank
    cdef Spot own = Spot(INPUT, piece.start), slot
    if schedule.local_rank != head:
        add(schedule, SEND, local(schedule, head), own, piece.nbytes)
        return
    for local_rank in range(group.first, group.end):
        slot = operand_slot(schedule, piece, local_rank)
        if local_rank != head:
            add(schedule, RECEIVE, local(schedule, local_rank), slot,
                piece.nbytes).is_operand = not schedule.group_size
        elif head != piece.rail:
            add_copy(schedule, own, slot, piece.nbytes)


cdef inline void collect_groups(Schedule schedule, const Piece* piece) noexcept nogil:
    cdef Group group = group_of(schedule, schedule.local_rank)
    if schedule.local_rank == piece.rail:
        group = next_group(schedule, 0, piece.rail)
        while group.first < group.end:
            add(schedule, RECEIVE, local(schedule, head_of(schedule, group, piece.rail)),
                operand_slot(schedule, piece, group.first),
                (group.end - group.first) * piece.nbytes)
            group = next_group(schedule, group.end, piece.rail)
    elif schedule.local_rank == head_of(schedule, group, piece.rail):
        add(schedule, SEND, local(schedule, piece.rail), operand_slot(schedule, piece, group.first),
            (group.end - group.first) * piece.nbytes)


cdef inline bint input_is_partial(Schedule schedule) noexcept nogil:
    """Whether this rank's input is its machine's partial value as it stands."""
    return (population(&schedule.topology, schedule.machine) == 1 and schedule.topology.levels > 0
            and schedule.width == schedule.partial_width)


cdef inline Spot value_at(Schedule schedule, const Piece* piece, int level) noexcept nogil:
    """Where the machine's partial value is as it comes to a level."""
    cdef int pairs = schedule.topology.pairs, first = 0 < 2 * pairs <= schedule.machine
    return Spot(INPUT, piece.start) if level == first and input_is_partial(schedule) else piece.sum


cdef inline void add_reduce(Schedule schedule, const Piece* piece, bint from_partials,
                            bint is_last) noexcept nogil:
    cdef Move* move = add(schedule, LOCAL_REDUCE, NOBODY, piece.result if is_last else piece.sum,
                          piece.nbytes // schedule.width)
    move.from_partials, move.to_partials = from_partials, not is_last


cdef inline void reduce_machine(Schedule schedule, const Piece* piece) noexcept nogil:
    cdef int local_rank
    if input_is_partial(schedule):
        return
    for local_rank in range(population(&schedule.topology, schedule.machine)):
        add(schedule, OPERAND, NOBODY,
            Spot(INPUT, piece.start) if local_rank == schedule.local_rank
            else operand_slot(schedule, piece, local_rank), 0)
    add_reduce(schedule, piece, False, schedule.topology.levels == 0)


cdef inline void pass_up(Schedule schedule, const Piece* piece, int level) noexcept nogil:
    cdef const Topology* topology = &schedule.topology
    cdef Edge edge = edge_of(topology, schedule.machine, level, piece.owner, schedule.exchanges)
    cdef u64 nbytes = piece.nbytes // schedule.width * schedule.partial_width
    if edge.partner == NOBODY:
        return
    cdef int peer = member(topology, edge.partner, piece.rail)
    if edge.is_parent:
        add_operand_receive(schedule, peer, level_slot(schedule, level), nbytes)
    if not edge.is_parent or (schedule.exchanges and span_of(topology, level)):
        add(schedule, SEND, peer, value_at(schedule, piece, level), nbytes)


cdef inline void reduce_level(Schedule schedule, const Piece* piece, int level) noexcept nogil:
    cdef const Topology* topology = &schedule.topology
    cdef Edge edge = edge_of(topology, schedule.machine, level, piece.owner, schedule.exchanges)
    if edge.partner == NOBODY or not edge.is_parent:
        return
    cdef Spot ours = value_at(schedule, piece, level), theirs = level_slot(schedule, level)
    add(schedule, OPERAND, NOBODY, ours if schedule.machine < edge.partner else theirs, 0)
    add(schedule, OPERAND, NOBODY, theirs if schedule.machine < edge.partner else ours, 0)
    add_reduce(schedule, piece, True, level == topology.levels - 1)


cdef inline void deliver(Schedule schedule, const Piece* piece) noexcept nogil:
    """Give each rank its part of the piece."""
    cdef const Topology* topology = &schedule.topology
    cdef const Call* call = schedule.call
    cdef u64 start, end, piece_end = piece.start + piece.nbytes
    cdef int rank, holder
    cdef Spot source, target
    for rank in range(rank_holding(call, piece.start), call.size):
        if result_start(call, rank) >= piece_end:
            break
        start = max(piece.start, result_start(call, rank))
        end = min(piece_end, result_start(call, rank) + result_bytes(call, rank))
        if start >= end:
            continue
        holder = member(
            topology, topology.machine_of[rank] if schedule.exchanges else piece.owner, piece.rail)
        source = Spot(WORK, piece.result.offset + start - piece.start)
        target = Spot(KEPT if schedule.kept_bytes else OUTPUT, start - result_start(call, rank))
        if holder == rank == call.rank:
            add_copy(schedule, source, target, end - start)
        elif holder == call.rank:
            add(schedule, SEND, rank, source, end - start)
        elif rank == call.rank:
            add(schedule, RECEIVE, holder, target, end - start)


cdef inline void return_kept(Schedule schedule) noexcept nogil:
    add_copy(schedule, Spot(KEPT, 0), Spot(OUTPUT, 0), schedule.kept_bytes)
