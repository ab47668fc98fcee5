"""What the real plans would cost on a machine that we lack. docs/performance.md has the method.

Each rank has a clock, in nanoseconds. All start together, and a call's time is the last rank's.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, partial

from sdmacoll._core.call.operation import Operation
from sdmacoll._core.shm import groups
from sdmacoll._core.shm.planner import Offer
from sdmacoll._core.shm.preview import Preview
from sdmacoll._transport.shm.transport import ShmTransport

from .checker import (
    ARRIVE,
    AWAIT,
    DEPART,
    GET,
    NO_SIGNAL,
    POST,
    PUT,
    REDUCE,
    STAGE,
    STORE,
    WAIT,
    without_collector,
)
from .planned_calls import Reduction

LINE = 64
SAME_CORE, SAME_CACHE, SAME_SOCKET, OTHER_SOCKET = range(4)
# Of a line that another core has written, on two EPYC 7R13: docs/performance.md has the source.
LATENCY = (0, 23, 107, 197)
OVERLAP = 16  # misses that a core has in flight
OWN_LINE = 1  # to copy a line, wherever it is
STEP = 4
SYSTEM_CALL, PINNED_PAGE = 1300, 300


def regular(ranks, in_cache=8, caches_in_socket=8):
    return [(r // in_cache // caches_in_socket, 0, r // in_cache) for r in range(ranks)]


@dataclass
class Cost:
    """The counts are averages over the ranks."""

    nanoseconds: float
    remote_lines: float = 0  # read from another L3 cache
    socket_lines: float = 0  # those of them from another socket
    bytes_read: float = 0  # of operands and results, its own input too
    root_system_calls: int = 0


class Machine:
    def __init__(self, places):
        self.places, self.size = places, len(places)
        self.distance = cache(self.distance)

    def distance(self, one, other):
        first, second = self.places[one], self.places[other]
        if one == other or first == second:
            return SAME_CORE if one == other else SAME_CACHE
        return SAME_SOCKET if first[:1] == second[:1] else OTHER_SOCKET

    def streaming(self, nbytes, distance):
        return math.ceil(nbytes / LINE) * max(OWN_LINE, LATENCY[distance] / OVERLAP)

    def message(self, sender, receiver, nbytes):
        """A textbook algorithm's: a copy into shared memory, a flag, and a copy or a sum out."""
        distance = self.distance(sender, receiver)
        flag = 2 * LATENCY[distance]  # the sender takes the line back, and the receiver fetches it
        return (
            4 * STEP + self.streaming(nbytes, SAME_CORE) + flag + self.streaming(nbytes, distance)
        )

    def binomial_tree(self, operation, nbytes):
        """Down from rank 0, and but for a Bcast first up to it."""
        steps = [1 << level for level in range((self.size - 1).bit_length())]
        down = sum(self.message(0, step, nbytes) for step in steps)
        return down if operation == Operation.BCAST else 2 * down

    def ring(self, operation, nbytes):
        """A scatter or reduce-scatter, and an allgather. The slowest link sets the pace."""
        share = math.ceil(nbytes / self.size)
        pace = max(self.message(rank - 1, rank, share) for rank in range(self.size))
        return 2 * (self.size - 1) * pace


class Model:
    def __init__(self, places, has_tree=None):
        self.machine, self.size = Machine(places), len(places)
        self.paths = groups.paths_to_root(places)
        self.can = ShmTransport(0, [0] * self.size, None).abilities
        self.can["has_tree"] = bool(self.paths) if has_tree is None else has_tree
        self.can["most_read_flat"] = groups.MOST_READ_FLAT
        self.positions = groups.positions(places)

    @without_collector()
    def cost(self, call):
        self.clocks, self.cost_so_far = [0.0] * self.size, Cost(0)
        self.posts, self.signals, self.releases = {}, defaultdict(list), {}
        self.nodes, self.writers = defaultdict(list), defaultdict(set)
        self.planners = [
            Preview(self.can, call.operation, rank, call.root, **call.fields(rank))
            for rank in range(self.size)
        ]
        self.offers = [
            planner.offer(call.send_mapped[rank], call.recv_mapped[rank])
            for rank, planner in enumerate(self.planners)
        ]
        self.is_packed, self.packed_lines = self.planners[0].is_packed(self.offers[0]), {}
        programs = {rank: self.program(rank, call) for rank in range(self.size)}
        waiting = {}
        while programs:  # in the order of their clocks, since the order of arrivals matters
            ready = [rank for rank in programs if rank not in waiting or waiting[rank]()]
            rank = min(ready, key=self.clocks.__getitem__)
            waiting[rank] = next(programs[rank], None)
            if waiting[rank] is None:
                del programs[rank]
        found = self.cost_so_far
        averages = (
            n / self.size for n in (found.remote_lines, found.socket_lines, found.bytes_read)
        )
        return Cost(max(self.clocks), *averages, found.root_system_calls)

    def program(self, rank, call):
        planner, offer = self.planners[rank], self.offers[rank]
        state = {"barriers": 0, "taken": defaultdict(int), "seen": {rank: offer}}
        if handshake := planner.tree_handshake(offer):
            yield from self.run(rank, call, handshake, state)
            body, _ = planner.tree_body(offer & self.offers[call.root])
            if (
                isinstance(call, Reduction)
                and any(
                    step["peer"] != rank and STAGE not in (step["source"], step["target"])
                    for step in body["steps"]
                )
                and not offer & Offer.INLINE
            ):
                for peer in range(self.size):  # their grants
                    self.read(rank, peer, LINE)
        else:
            yield from self.run(rank, call, planner.handshake(offer, 0)[0], state)
            body, _ = planner.body(state["seen"])
        yield from self.run(rank, call, body, state)

    def read(self, rank, writer, nbytes):
        distance = self.machine.distance(rank, writer)
        self.clocks[rank] += self.machine.streaming(nbytes, distance)
        self.cost_so_far.remote_lines += math.ceil(nbytes / LINE) * (distance >= SAME_SOCKET)
        self.cost_so_far.socket_lines += math.ceil(nbytes / LINE) * (distance == OTHER_SOCKET)

    def hear(self, rank, writer, time):
        """The writer takes back a line that is being polled, and then the reader fetches it."""
        arrival = time + 2 * LATENCY[self.machine.distance(rank, writer)]
        self.clocks[rank] = max(self.clocks[rank], arrival)
        self.read(rank, writer, LINE)

    def run(self, rank, call, plan, state):
        skips = is_last = False
        for turn in range(plan["rounds"]):
            for step in plan["steps"]:
                piece, kind, peer = turn - step["first"], step["kind"], step["peer"]
                if not 0 <= piece < step["pieces"] or (skips and kind != DEPART):
                    continue
                self.clocks[rank] += STEP
                nbytes = min(plan["chunk"], step["bytes"] - piece * plan["chunk"])
                if kind == POST:
                    self.read(rank, rank, nbytes)
                    self.cost_so_far.bytes_read += nbytes
                    self.posts[rank] = self.clocks[rank]
                    if self.is_packed:
                        yield from self.pack(rank, nbytes)
                elif kind == AWAIT:
                    if peer not in self.posts:
                        yield lambda peer=peer: peer in self.posts
                    self.hear(rank, peer, self.posts[peer])
                    state["seen"][peer] = self.offers[peer]
                elif kind == WAIT:
                    raised, taken = self.signals[peer, rank, step["signal"]], state["taken"]
                    count = taken[peer, step["signal"]] = taken[peer, step["signal"]] + 1
                    if len(raised) < count:
                        yield lambda raised=raised, count=count: len(raised) >= count
                    self.hear(rank, peer, raised[count - 1])
                elif kind == ARRIVE:
                    state["barriers"] += 1
                    is_last = yield from self.arrive(rank, state["barriers"])
                    skips = not is_last
                elif kind == DEPART:
                    number, skips = state["barriers"], False
                    if is_last:
                        self.releases[number] = rank, self.clocks[rank]
                    yield lambda number=number: number in self.releases
                    self.hear(rank, *self.releases[number])
                elif kind in (PUT, GET, REDUCE, STORE):
                    self.move(rank, call, step, nbytes)
                if kind != WAIT and step["signal"] != NO_SIGNAL:
                    self.clocks[rank] += LATENCY[self.machine.distance(rank, peer)] / OVERLAP
                    self.signals[rank, peer, step["signal"]].append(self.clocks[rank])

    def arrive(self, rank, number):
        """Those who come to a node take turns to own its line."""
        for node in self.paths[rank]:
            yield lambda: True
            earlier = self.nodes[node, number]
            holder, free_at = earlier[-1] if earlier else (node.owner, 0)
            distance = self.machine.distance(rank, holder)
            self.clocks[rank] = max(self.clocks[rank], free_at) + LATENCY[distance]
            self.read(rank, holder, LINE)
            earlier.append((rank, self.clocks[rank]))
            if len(earlier) < node.arrivals:
                return False
        return True

    def pack(self, rank, nbytes):
        """A line's writers take turns. The first takes it from its last reader, anywhere."""
        yield lambda: True
        line = self.positions[rank] * nbytes // LINE
        farthest = max(range(self.size), key=partial(self.machine.distance, rank))
        holder, free_at = self.packed_lines.get(line, (farthest, 0))
        latency = LATENCY[self.machine.distance(rank, holder)]
        self.clocks[rank] = max(self.clocks[rank], free_at) + latency
        self.read(rank, holder, LINE)
        self.packed_lines[line] = rank, self.clocks[rank]

    def move(self, rank, call, step, nbytes):
        if self.is_packed and step["kind"] == REDUCE:
            line = self.positions[step["peer"]] * nbytes // LINE
            self.read(rank, self.packed_lines[line][0], LINE)
            self.packed_lines[line] = rank, self.clocks[rank]
            self.cost_so_far.bytes_read += nbytes
            return
        reads_peer = step["kind"] in (GET, REDUCE)
        owner, side = step["peer"], "source" if reads_peer else "target"
        mapped = (call.send_mapped if reads_peer else call.recv_mapped)[owner]
        is_inline = self.offers[owner] & Offer.INLINE
        if owner != rank and step[side] != STAGE and not (mapped or is_inline):
            self.clocks[rank] += SYSTEM_CALL + PINNED_PAGE * math.ceil(nbytes / 4096)
            self.cost_so_far.root_system_calls += rank == call.root
        if step["kind"] != STORE:
            source = owner if reads_peer else rank
            writers = self.writers[source] if step["source"] == STAGE and reads_peer else None
            farthest = max(writers or [source], key=lambda it: self.machine.distance(rank, it))
            self.read(rank, farthest, nbytes)
            self.cost_so_far.bytes_read += nbytes
        if not reads_peer and (owner != rank or step["kind"] == STORE):
            self.clocks[rank] += self.machine.streaming(nbytes, self.machine.distance(rank, owner))
        if not reads_peer and step["target"] == STAGE and is_inline:
            self.writers[owner].add(rank)
