"""Runs the real planner's plans symbolically, and finds deadlocks, races and misplaced bytes.

Each rank has a vector clock, which signals and headers pass on. A memory access is an event, and an
event has witnesses: the (rank, time) pairs from which it is known to be over. A rank witnesses its
own copies at once, unless they are queued; then the witnesses are its next quiet, and the peer's
wait for a later signal. Two accesses to the same bytes, one of them a write, race unless the later
one's clock has reached a witness of the earlier. Every wait is for one particular signal, so that
verdict holds for all schedules, though only one is run.

The ranks' programs are modelled too: each overwrites its buffers before and after every call.
Every byte carries its origin, and a reduction has one only if it took that byte of all ranks in
order.
"""

import gc
from bisect import bisect_left, bisect_right
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from operator import itemgetter

import numpy as np
from sdmacoll._core.shm.reduction_plans import REACHABLE

from sdmacoll._core.call.operation import Route
from sdmacoll._core.shm.planner import HEADER_SLOTS, Offer
from sdmacoll._core.shm.preview import Preview

from .planned_calls import REDUCED, Personalized, Reduction

PUT, GET, SIGNAL, WAIT, QUIET, POST, AWAIT, REDUCE, STORE, ARRIVE, DEPART = range(11)
SEND, RECV, STAGE = range(3)
NO_SIGNAL, DATA, CREDIT = -1, 0, 1


class Flaw(Exception):
    pass


@contextmanager
def without_collector():
    """It would spend half the time walking millions of events, and free none."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@dataclass
class Memory:
    name: str
    size: int = 0
    reads: list = field(default_factory=list)  # (start, end, event)
    # Disjoint and in order: (start, end, event, origin of the first byte)
    writes: list = field(default_factory=list)

    def order_after(self, accesses, start, end, known):
        for access in accesses:
            for rank, time in access[2]:
                if known[rank] >= time:
                    break
            else:
                raise Flaw(f"race on bytes {start} to {end} of {self.name}")

    def last_writes(self, start, end, known):
        if not 0 <= start <= end <= self.size:
            raise Flaw(f"out of bounds: bytes {start} to {end} of {self.name}")
        first = bisect_right(self.writes, start, key=itemgetter(1))
        span = slice(first, bisect_left(self.writes, end, key=itemgetter(0)))
        self.order_after(self.writes[span], start, end, known)
        return span

    def read(self, start, end, event, known):
        """Returns the origin of the bytes, if they all have one."""
        found = self.writes[self.last_writes(start, end, known)]
        self.reads.append((start, end, event))
        if not found or start < found[0][0] or found[-1][1] < end:
            return None
        for before, after in pairwise(found):
            if before[1] != after[0] or advanced(before[3], after[0] - before[0]) != after[3]:
                return None
        return advanced(found[0][3], start - found[0][0])

    def write(self, start, end, event, known, origin):
        if start == end:
            return
        span = self.last_writes(start, end, known)
        if overlapping := [old for old in self.reads if old[0] < end and start < old[1]]:
            self.order_after(overlapping, start, end, known)
            # Whatever is ordered after this write is also after the reads that it covers.
            self.reads = [old for old in self.reads if old[0] < start or end < old[1]]
        pieces = [(start, end, event, origin)]
        for first, last, old_event, old_origin in self.writes[span]:
            if first < start:
                pieces.insert(0, (first, start, old_event, old_origin))
            if end < last:
                pieces.append((end, last, old_event, advanced(old_origin, end - first)))
        self.writes[span] = pieces


def advanced(origin, distance):
    return origin and (origin[0], origin[1] + distance)


class Rank:
    def __init__(self, rank, size):
        self.known = np.zeros(size, int)
        self.in_flight = defaultdict(list)  # peer: events on that queue that we have not waited for
        self.consumed = defaultdict(int)  # (peer, signal): count
        self.unchecked = self.barriers = 0
        self.source = None  # the memory that it sends from, and where it starts in that
        self.operands = []  # of the reduction that it is making: origin, memory, start and end
        self.stored = False  # whether that reduction has all its operands
        self.send, self.recv, self.stage = (
            Memory(f"rank {rank}'s {name}") for name in ("send buffer", "receive buffer", "staging")
        )
        self.slots = [Memory(f"rank {rank}'s header slot") for _ in range(HEADER_SLOTS)]


class Checker:
    """`sabotage(rank, plan)` may edit each plan before it runs."""

    def __init__(self, abilities, size, sabotage=None):
        self.can, self.size = abilities, size
        self.sabotage = sabotage or (lambda rank, plan: None)
        self.ranks = [Rank(rank, size) for rank in range(size)]
        self.signals = defaultdict(list)  # (from, to, signal): each one's clock and copies
        self.headers = {}  # (rank, sequence): (clock, offer)
        self.planners = {}  # (rank, sequence): its Preview
        self.routes = defaultdict(set)  # sequence: the routes that ranks chose
        self.barriers = defaultdict(list)  # number: the clocks of those that have arrived
        self.releases = {}  # number: the clock of the last, as it let the others go
        self.events = 0

    @without_collector()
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
        for sequence, call in enumerate(calls, 1):
            # The blocks of a personalized call have routes of their own, and a stray signal or a
            # deadlock shows if their two ends differ.
            if len(self.routes[sequence]) != 1 and not isinstance(call, Personalized):
                raise Flaw(f"ranks chose different routes: {self.routes[sequence]}")
        return [max(self.routes[sequence]) for sequence in range(1, len(calls) + 1)]

    def event(self, rank):
        """Something that the rank does now."""
        self.events += 1
        self.ranks[rank].known[rank] = self.events
        return [(rank, self.events)]

    def witness(self, rank, events):
        now = self.event(rank)
        for event in events:
            event += now

    def program(self, rank, calls):
        me = self.ranks[rank]
        for sequence, call in enumerate(calls, 1):
            fields = call.fields(rank) | {"in_place": call.in_place[rank]}
            planner = Preview(self.can, call.operation, rank, call.root, **fields)
            self.planners[rank, sequence] = planner
            me.stage.size = planner.staging_bytes()
            self.fill_buffers(rank, sequence, call)
            offer = planner.offer(call.send_mapped[rank], call.recv_mapped[rank])
            on_tree = planner.tree_handshake(offer)
            if isinstance(call, Reduction) and rank == call.root and not call.may_split:
                offer &= ~REACHABLE
            seen = {rank: offer}
            handshake, me.unchecked = planner.handshake(offer, me.unchecked)
            if on_tree:
                yield from self.execute(rank, sequence, call, on_tree, seen)
                del handshake["steps"][0]  # it has posted
            if on_tree and self.is_unanimous(sequence, call):
                body, route = planner.tree_body(offer & seen[call.root])
            else:
                yield from self.execute(rank, sequence, call, handshake, seen)
                body, route = planner.body(seen)
            self.routes[sequence].add(Route(route))
            yield from self.execute(rank, sequence, call, body, seen)
            self.check_result(rank, sequence, call)

    def is_unanimous(self, sequence, call):
        """Once all have posted."""
        offers = {self.headers[rank, sequence][1] & ~REACHABLE for rank in range(self.size)}
        return len(offers) == 1 or not isinstance(call, Reduction)

    def overwrite(self, rank, memory, start, end, origin=None):
        memory.write(start, end, self.event(rank), self.ranks[rank].known, origin)

    def fill_buffers(self, rank, sequence, call):
        me = self.ranks[rank]
        me.send.size, me.recv.size, inside = call.buffers(rank)
        memory, start = me.source = (me.send, 0) if inside is None else (me.recv, inside)
        self.overwrite(rank, memory, start, start + me.send.size, ((sequence, rank), 0))

    def check_result(self, rank, sequence, call):
        me, found, expected = self.ranks[rank], defaultdict(int), call.expected(rank)
        if any(me.in_flight.values()):
            raise Flaw(f"race: rank {rank} returns with steps in flight")
        for start, end, _, origin in me.recv.writes:
            if origin is None:
                raise Flaw(f"misplaced: rank {rank} received garbage at byte {start}")
            (sent_in, source), position = origin
            if isinstance(call, Reduction) and call.in_place[rank] and source == rank:
                continue  # input that no result covers
            place, _, first = expected.get(source, (-1, 0, position + 1))
            if sent_in != sequence or start - place != position - first:
                raise Flaw(f"misplaced: rank {rank} has {origin} at byte {start}")
            found[source] += end - start
        if found != {source: count for source, (_, count, _) in expected.items() if count}:
            raise Flaw(f"misplaced: rank {rank} received {dict(found)} bytes of {expected}")
        for memory in (me.send, me.recv):
            self.overwrite(rank, memory, 0, memory.size)
            # The next call has other buffers, so a late access is out of bounds or misplaced.
            memory.reads, memory.writes, memory.size = [], [], 0

    def execute(self, rank, sequence, call, plan, seen):
        """Yields a description of each wait that cannot end yet."""
        self.sabotage(rank, plan)
        me, skips = self.ranks[rank], False
        for turn in range(plan["rounds"]):
            for step in plan["steps"]:
                piece, kind, peer = turn - step["first"], step["kind"], step["peer"]
                if not 0 <= piece < step["pieces"] or (skips and kind != DEPART):
                    continue
                if kind == ARRIVE:
                    is_last = self.arrive(rank, sequence, seen)
                    skips = not (is_last and self.is_unanimous(sequence, call))
                elif kind == DEPART:
                    yield from self.depart(rank, sequence, is_last, seen)
                    skips = False
                elif kind == POST:
                    self.post(rank, sequence, call, step["bytes"], seen[rank])
                elif kind == AWAIT:
                    while (peer, sequence) not in self.headers:
                        yield f"header {sequence} of rank {peer}"
                    known, seen[peer] = self.headers[peer, sequence]
                    np.maximum(me.known, known, out=me.known)
                    self.read_header(rank, peer, sequence)
                elif kind == WAIT:
                    raised, key = self.signals[peer, rank, step["signal"]], (peer, step["signal"])
                    while len(raised) <= me.consumed[key]:
                        yield f"signal {step['signal']} of rank {peer}"
                    known, landed = raised[me.consumed[key]]
                    np.maximum(me.known, known, out=me.known)
                    self.witness(rank, landed)
                    me.consumed[key] += 1
                elif kind == QUIET:
                    self.witness(rank, me.in_flight.pop(peer, ()))
                elif kind in (REDUCE, STORE):
                    self.local_reduce(rank, sequence, call, plan, step, piece, seen)
                else:
                    self.issue(rank, sequence, call, plan, step, piece, seen)

    def arrive(self, rank, sequence, seen):
        me = self.ranks[rank]
        me.barriers += 1
        self.event(rank)
        (clocks := self.barriers[me.barriers]).append(me.known.copy())
        if len(clocks) == self.size:
            self.learn_all(rank, sequence, np.max(clocks, axis=0), seen)
        return len(clocks) == self.size

    def depart(self, rank, sequence, is_last, seen):
        me = self.ranks[rank]
        if is_last:
            self.releases[me.barriers] = me.known.copy()
        while me.barriers not in self.releases:
            yield f"barrier {me.barriers}"
        self.learn_all(rank, sequence, self.releases[me.barriers], seen)

    def learn_all(self, rank, sequence, known, seen):
        np.maximum(self.ranks[rank].known, known, out=self.ranks[rank].known)
        self.event(rank)
        if len(seen) < self.size:
            seen.update({peer: self.headers[peer, sequence][1] for peer in range(self.size)})

    def post(self, rank, sequence, call, inline, offer):
        """A slot has the header at byte 0, and the inline block from byte 1."""
        me, event = self.ranks[rank], self.event(rank)
        slot = me.slots[sequence % HEADER_SLOTS]
        slot.size = 1 + self.can["inline_bytes"] * (4 if self.can["has_tree"] else 1)
        slot.write(0, 1, event, me.known, (sequence, 0))
        (memory, base), filled = me.source, 1
        for start, length in call.inline_blocks(rank, inline) if inline else ():
            if length:
                origin = memory.read(base + start, base + start + length, event, me.known)
                slot.write(filled, filled := filled + length, event, me.known, origin)
        if filled != 1 + inline:
            raise Flaw(f"misplaced: rank {rank} posts {inline} bytes, but has {filled - 1}")
        self.headers[rank, sequence] = me.known.copy(), offer

    def read_header(self, rank, peer, sequence):
        me, event = self.ranks[rank], self.event(rank)
        self.ranks[peer].slots[sequence % HEADER_SLOTS].read(0, 1, event, me.known)

    def issue(self, rank, sequence, call, plan, step, piece, seen):
        me, peer, event = self.ranks[rank], step["peer"], self.event(rank)
        if self.can["queued"]:
            event = []
            me.in_flight[peer].append(event)
        if step["kind"] != SIGNAL:
            ends = (rank, peer) if step["kind"] == PUT else (peer, rank)
            if step["kind"] == GET and not self.can["pull"]:
                raise Flaw("a get on a transport that cannot pull")
            (source, *read), (target, *written) = (
                self.piece(rank, owner, side, sequence, call, plan, step, piece, seen)
                for owner, side in zip(ends, ("source", "target"), strict=True)
            )
            # Queued copies are not ordered among themselves, even on one queue.
            target.write(*written, event, me.known, source.read(*read, event, me.known))
        if step["signal"] != NO_SIGNAL:
            self.signals[rank, peer, step["signal"]].append(
                (me.known.copy(), me.in_flight[peer][:])
            )

    def local_reduce(self, rank, sequence, call, plan, step, piece, seen):
        """The CPU makes it at once, on any transport."""
        me, event = self.ranks[rank], self.event(rank)
        if step["peer"] != rank and not self.can["pull"]:
            raise Flaw("a reduction in a peer's memory, on a transport that cannot reach that")
        side = "source" if step["kind"] == REDUCE else "target"
        memory, *span = self.piece(
            rank, step["peer"], side, sequence, call, plan, step, piece, seen
        )
        if step["kind"] == REDUCE:
            me.operands = [] if me.stored else me.operands
            me.operands.append((memory.read(*span, event, me.known), memory, *span))
        else:
            origins = [operand[0] for operand in me.operands]
            position = origins[0] and origins[0][1]
            if origins != [((sequence, source), position) for source in range(self.size)]:
                raise Flaw(f"misordered: rank {rank} reduces {origins}")
            for _, source, start, end in me.operands:
                if source is memory and start < span[1] and span[0] < end and start != span[0]:
                    raise Flaw(f"race: rank {rank} reduces into bytes that overlap an operand")
            memory.write(*span, event, me.known, ((sequence, REDUCED), position))
        me.stored = step["kind"] == STORE

    def piece(self, rank, owner, side, sequence, call, plan, step, piece, seen):
        """The memory, start and end of a step's source or target."""
        done = piece * plan["chunk"]
        memory, base = self.region(rank, owner, step[side], sequence, call, seen)
        if step["kind"] in (REDUCE, STORE) and owner != rank and step[side] != STAGE:
            mapped = call.send_mapped if step[side] == SEND else call.recv_mapped
            if not (mapped[owner] or seen[owner] & Offer.INLINE):
                raise Flaw(f"rank {rank} cannot reduce in rank {owner}'s ordinary memory")
        slide = piece % plan["depth"] * plan["chunk"] if step[side] == STAGE else done
        start = base + step[f"{side}_offset"] + slide
        return memory, start, start + min(plan["chunk"], step["bytes"] - done)

    def region(self, rank, owner, region, sequence, call, seen):
        them, block = self.ranks[owner], 0
        if region == STAGE:
            return them.stage, 0
        if owner != rank:
            if owner not in seen:
                raise Flaw(f"race: rank {rank} touches rank {owner}'s buffer without its grant")
            if isinstance(call, Personalized):
                ours, theirs = self.planners[rank, sequence], self.planners[owner, sequence]
                extents = ours.extents(theirs, seen[owner])
                block = extents["sent_offset" if region == SEND else "received_offset"]
            if seen[owner] & Offer.INLINE:
                if region != SEND:
                    raise Flaw(f"rank {owner}'s inline header grants no receive buffer")
                return them.slots[sequence % HEADER_SLOTS], 1 + block
            mapped = call.send_mapped if region == SEND else call.recv_mapped
            if not (mapped[owner] or self.can["any_memory"]):
                raise Flaw(f"rank {rank} cannot reach rank {owner}'s ordinary memory")
        memory, base = them.source if region == SEND else (them.recv, 0)
        return memory, base + block
