"""Runs the real planner's plans symbolically, and finds deadlocks, races and misplaced bytes.

Every memory access is an event with one bit. What an agent is ordered after is the set of bits that
it knows, and signals, headers and quiets pass that knowledge on. Two accesses to the same bytes, one
of them a write, race unless the later knows of the earlier. Every wait is for one particular signal,
so that verdict holds for all schedules, though only one is run.

The ranks' programs are modelled too: each overwrites its buffers before and after every call.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from sdmacoll._core.planner import HEADER_SLOTS, Offer, Operation, Preview, Route

PUT, GET, SIGNAL, WAIT, QUIET, POST, AWAIT = range(7)
SEND, RECV, STAGE = range(3)
NO_SIGNAL, DATA, CREDIT = -1, 0, 1


class Flaw(Exception):
    pass


@dataclass
class Call:
    operation: Operation
    counts: list[int]
    root: int = 0
    # By rank:
    offsets: list[list[int]] = None
    in_place: list[bool] = None
    send_mapped: list[bool] = None
    recv_mapped: list[bool] = None

    def packed_offsets(self):
        return [sum(self.counts[:rank]) for rank in range(len(self.counts))]


@dataclass
class Memory:
    name: str
    size: int = 0
    reads: list = field(default_factory=list)  # (start, end, event)
    writes: list = field(default_factory=list)  # (start, end, event, origin of the first byte)

    def order_after(self, accesses, start, end, known):
        if not 0 <= start <= end <= self.size:
            raise Flaw(f"out of bounds: bytes {start} to {end} of {self.name}")
        for access in accesses:
            if access[0] < end and start < access[1] and not known & access[2]:
                raise Flaw(f"race on bytes {start} to {end} of {self.name}")

    def read(self, start, end, event, known):
        self.order_after(self.writes, start, end, known)
        self.reads.append((start, end, event))
        for first, last, _, origin in reversed(self.writes):
            if first < end and start < last:
                whole = origin and first <= start and end <= last
                return (origin[0], origin[1] + start - first) if whole else None
        return None

    def write(self, start, end, event, known, origin):
        self.order_after(self.writes, start, end, known)
        self.order_after(self.reads, start, end, known)
        # Whatever is ordered after this write is also after the accesses that it covers.
        self.reads = [old for old in self.reads if old[0] < start or end < old[1]]
        self.writes = [old for old in self.writes if old[0] < start or end < old[1]]
        self.writes.append((start, end, event, origin))


class Rank:
    def __init__(self, rank):
        self.known = 0
        self.in_flight = defaultdict(int)  # peer: events on that queue that we have not waited for
        self.consumed = defaultdict(int)  # (peer, signal): count
        self.unchecked = 0
        self.send, self.recv, self.stage = (
            Memory(f"rank {rank}'s {name}") for name in ("send buffer", "receive buffer", "staging")
        )
        self.slots = [Memory(f"rank {rank}'s header slot") for _ in range(HEADER_SLOTS)]


class Checker:
    """`sabotage(rank, plan)` may edit each plan before it runs."""

    def __init__(self, abilities, size, sabotage=None):
        self.can, self.size = abilities, size
        self.sabotage = sabotage or (lambda rank, plan: None)
        self.ranks = [Rank(rank) for rank in range(size)]
        self.signals = defaultdict(list)  # (from, to, signal): what each one made known
        self.headers = {}  # (rank, sequence): (what it made known, offer)
        self.routes = defaultdict(set)  # sequence: the routes that ranks chose
        self.events = 0

    def run(self, calls):
        """Returns the route of each call."""
        running = {rank: self.program(rank, calls) for rank in range(self.size)}
        while running:
            before = self.events, len(running)
            waits = {rank: next(program, None) for rank, program in running.items()}
            running = {rank: running[rank] for rank, wait in waits.items() if wait}
            if before == (self.events, len(running)):
                raise Flaw(f"deadlock: {waits}")
        for (source, target, signal), raised in self.signals.items():
            if len(raised) != self.ranks[target].consumed[source, signal]:
                raise Flaw(f"stray signal {signal} from rank {source} to rank {target}")
        if any(len(routes) != 1 for routes in self.routes.values()):
            raise Flaw(f"ranks chose different routes: {self.routes}")
        return [min(self.routes[sequence]) for sequence in range(1, len(calls) + 1)]

    def event(self):
        self.events += 1
        return 1 << self.events

    def program(self, rank, calls):
        me = self.ranks[rank]
        for sequence, call in enumerate(calls, 1):
            offsets = call.offsets[rank]
            packed = all(
                not count or offset == usual
                for count, offset, usual in zip(
                    call.counts, offsets, call.packed_offsets(), strict=True
                )
            )
            planner = Preview(
                self.can,
                call.operation,
                rank,
                call.root,
                call.counts,
                offsets,
                packed,
                call.in_place[rank],
            )
            me.stage.size = planner.staging_bytes()
            self.fill_buffers(rank, sequence, call)
            offer = planner.offer(call.send_mapped[rank], call.recv_mapped[rank])
            opening, me.unchecked = planner.opening(offer, me.unchecked)
            seen = {rank: offer}
            yield from self.execute(rank, sequence, call, opening, seen)
            common = offer
            for theirs in seen.values():
                common &= theirs
            body, route = planner.body(common)
            self.routes[sequence].add(Route(route))
            yield from self.execute(rank, sequence, call, body, seen)
            self.check_result(rank, sequence, call)

    def overwrite(self, rank, memory, start, end, origin=None):
        me, event = self.ranks[rank], self.event()
        memory.write(start, end, event, me.known, origin)
        me.known |= event

    def fill_buffers(self, rank, sequence, call):
        me, count = self.ranks[rank], call.counts[rank]
        me.send.size = count
        me.recv.size = max(map(sum, zip(call.counts, call.offsets[rank], strict=True)))
        memory, start = self.send_buffer(rank, call)
        self.overwrite(rank, memory, start, start + count, ((sequence, rank), 0))

    def send_buffer(self, rank, call):
        me = self.ranks[rank]
        return (me.recv, call.offsets[rank][rank]) if call.in_place[rank] else (me.send, 0)

    def check_result(self, rank, sequence, call):
        me, found = self.ranks[rank], defaultdict(int)
        if any(me.in_flight.values()):
            raise Flaw(f"race: rank {rank} returns with steps in flight")
        for start, end, _, origin in me.recv.writes:
            if origin is None and start < end:
                raise Flaw(f"misplaced: rank {rank} received garbage at byte {start}")
            if start < end:
                (sent_in, source), position = origin
                if sent_in != sequence or start != call.offsets[rank][source] + position:
                    raise Flaw(f"misplaced: rank {rank} has {origin} at byte {start}")
                found[source] += end - start
        if [found[source] for source in range(self.size)] != call.counts:
            raise Flaw(f"misplaced: rank {rank} received {dict(found)} bytes of {call.counts}")
        for memory in (me.send, me.recv):
            self.overwrite(rank, memory, 0, memory.size)
            # The next call has other buffers, so a late access is out of bounds or misplaced.
            memory.reads, memory.writes, memory.size = [], [], 0

    def execute(self, rank, sequence, call, plan, seen):
        """Yields a description of each wait that cannot end yet."""
        self.sabotage(rank, plan)
        me = self.ranks[rank]
        for turn in range(plan["rounds"]):
            for step in plan["steps"]:
                piece, kind, peer = turn - step["first"], step["kind"], step["peer"]
                if not 0 <= piece < step["pieces"]:
                    continue
                if kind == POST:
                    self.post(rank, sequence, call, step["bytes"], seen[rank])
                elif kind == AWAIT:
                    while (peer, sequence) not in self.headers:
                        yield f"header {sequence} of rank {peer}"
                    known, seen[peer] = self.headers[peer, sequence]
                    me.known |= known
                    self.read_header(rank, peer, sequence)
                elif kind == WAIT:
                    raised, key = self.signals[peer, rank, step["signal"]], (peer, step["signal"])
                    while len(raised) <= me.consumed[key]:
                        yield f"signal {step['signal']} of rank {peer}"
                    me.known |= raised[me.consumed[key]] | self.event()
                    me.consumed[key] += 1
                elif kind == QUIET:
                    me.known |= me.in_flight.pop(peer, 0)
                else:
                    self.issue(rank, sequence, call, plan, step, piece, seen)

    def post(self, rank, sequence, call, inline, offer):
        """A slot has the header at byte 0, and the inline block from byte 1."""
        me, event = self.ranks[rank], self.event()
        slot = me.slots[sequence % HEADER_SLOTS]
        slot.size = 1 + self.can["inline_bytes"]
        slot.write(0, 1, event, me.known, (sequence, 0))
        if inline:
            memory, start = self.send_buffer(rank, call)
            origin = memory.read(start, start + inline, event, me.known)
            slot.write(1, 1 + inline, event, me.known, origin)
        me.known |= event
        self.headers[rank, sequence] = me.known, offer

    def read_header(self, rank, peer, sequence):
        me, event = self.ranks[rank], self.event()
        self.ranks[peer].slots[sequence % HEADER_SLOTS].read(0, 1, event, me.known)
        me.known |= event

    def issue(self, rank, sequence, call, plan, step, piece, seen):
        me, peer, event = self.ranks[rank], step["peer"], self.event()
        if step["kind"] != SIGNAL:
            done = piece * plan["chunk"]
            length = min(plan["chunk"], step["bytes"] - done)
            ends = (rank, peer) if step["kind"] == PUT else (peer, rank)
            if step["kind"] == GET and not self.can["pull"]:
                raise Flaw("a get on a transport that cannot pull")
            places = []
            for owner, side in zip(ends, ("source", "target"), strict=True):
                memory, base = self.region(rank, owner, step[side], sequence, call, seen)
                slide = piece % plan["depth"] * plan["chunk"] if step[side] == STAGE else done
                start = base + step[f"{side}_offset"] + slide
                places.append((memory, start, start + length))
            (source, *read), (target, *written) = places
            # Queued copies are not ordered among themselves, even on one queue.
            target.write(*written, event, me.known, source.read(*read, event, me.known))
        if self.can["queued"]:
            me.in_flight[peer] |= event
        else:
            me.known |= event
        if step["signal"] != NO_SIGNAL:
            self.signals[rank, peer, step["signal"]].append(me.known | me.in_flight[peer])

    def region(self, rank, owner, region, sequence, call, seen):
        them = self.ranks[owner]
        if region == STAGE:
            return them.stage, 0
        if owner != rank:
            if owner not in seen:
                raise Flaw(f"race: rank {rank} touches rank {owner}'s buffer without its grant")
            if seen[owner] & Offer.INLINE:
                if region != SEND:
                    raise Flaw(f"rank {owner}'s inline header grants no receive buffer")
                return them.slots[sequence % HEADER_SLOTS], 1
            mapped = call.send_mapped if region == SEND else call.recv_mapped
            if not (mapped[owner] or self.can["any_memory"]):
                raise Flaw(f"rank {rank} cannot reach rank {owner}'s ordinary memory")
        return self.send_buffer(owner, call) if region == SEND else (them.recv, 0)
