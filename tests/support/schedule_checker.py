"""Runs the real rounds of a call across machines symbolically, and finds what is wrong with them.

A message ends only once both its ranks have posted it, and may use its buffer until its round ends.
Two ranks' messages meet in the order in which they were posted, so one run stands for all.

Every byte carries its origin: a value, and a position in that. A value is a rank's input, or a
reduction of values, which is numbered by its tree. So a result shows the order in which it was
added up.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import reduce
from operator import itemgetter

import numpy as np
from mpi4py import MPI
from sdmacoll._core.schedule.preview import rounds_of
from sdmacoll._core.schedule.schedule import Act, Area, Schedule

from sdmacoll._core.call.operation import Operation
from sdmacoll._core.call.reductions import reduction_of
from sdmacoll._core.gpu.collective import limits_of

from .checker import Flaw, without_collector
from .order import combined
from .planned_calls import REDUCED, Reduction

SEND, RECEIVE, COPY, LOCAL_REDUCE, OPERAND = map(int, Act)
INPUT, OUTPUT, WORK, KEPT = map(int, Area)
NO_LANDING = 2**64 - 1
GIVEN, PARTIAL, FINAL = "given", "partial", "final"  # the forms of a value


class Memory:
    def __init__(self, name, size):
        self.name, self.size = name, size
        self.parts = []  # disjoint and in order: (start, end, value, position of byte 0)
        self.sending, self.receiving = set(), []  # spans that the round's messages use

    def claim(self, start, end, writes):
        if end > self.size:
            raise Flaw(f"out of bounds: bytes {start} to {end} of {self.name}")
        for spans in (self.receiving, self.sending if writes else ()):
            for first, last in spans:
                if first < end and start < last:
                    raise Flaw(f"race on bytes {start} to {end} of {self.name}")

    def under(self, start, end):
        first = bisect_right(self.parts, start, key=itemgetter(1))
        return slice(first, bisect_left(self.parts, end, key=itemgetter(0)))

    def read(self, start, end):
        """Returns parts that count from `start`, with those that continue each other joined."""
        found, reached = [], start
        for first, last, value, zero in self.parts[self.under(start, end)]:
            if first > reached:
                break
            begin = reached - start
            if found and found[-1][2:] == (value, zero + start):
                begin = found.pop()[0]
            reached = min(last, end)
            found.append((begin, reached - start, value, zero + start))
        if reached < end:
            raise Flaw(f"misplaced: nothing has been put at byte {reached} of {self.name}")
        return found

    def write(self, start, end, parts):
        span = self.under(start, end)
        new = [(start + a, start + b, value, zero - start) for a, b, value, zero in parts]
        if old := self.parts[span]:
            if old[0][0] < start:
                new.insert(0, (old[0][0], start, *old[0][2:]))
            if end < old[-1][1]:
                new.append((end, *old[-1][1:]))
        self.parts[span] = new


class Rank:
    def __init__(self, rank, call, rounds, schedule):
        sent, received, inside = call.buffers(rank)
        sizes = {INPUT: sent, OUTPUT: received, KEPT: schedule.kept_bytes}
        sizes[WORK] = schedule.limits["work_bytes"]
        self.areas = [Memory(f"rank {rank}'s {area.name}", sizes[area]) for area in Area]
        self.bases = [0] * len(Area)
        if inside is not None:
            self.areas[INPUT], self.bases[INPUT] = self.areas[OUTPUT], inside
        self.sent = sent
        if sent:
            start = self.bases[INPUT]
            self.areas[INPUT].write(start, start + sent, [(0, sent, (GIVEN, rank), 0)])
        self.given = self.areas[INPUT].parts[:]
        self.rank, self.rounds, self.round, self.unmatched = rank, rounds, 0, 0
        self.operands = {}  # the round in which each spot got an operand
        self.grants = {}  # what each peer's landings count from
        self.heard = self.hearing = 1 << rank  # a bit for each rank, before and in this round

    def take(self, area, offset, nbytes, writes):
        memory, start = self.areas[area], self.bases[area] + offset
        if nbytes:
            if area == INPUT and (writes or offset + nbytes > self.sent):
                raise Flaw(f"out of bounds: rank {self.rank} misuses its input at byte {offset}")
            memory.claim(start, start + nbytes, writes)
        return memory, start, start + nbytes


@dataclass
class Traffic:
    rounds: int
    messages: list  # (sender, receiver, bytes, the receiver's area)


class ScheduleChecker:
    """`sabotage(rank, rounds)` may edit each rank's rounds before they run. With `gpu_staging`,
    they are the rounds of GPUs that have so many bytes of it."""

    def __init__(self, machine_of, sabotage=None, gpu_staging=None):
        self.machine_of, self.schedule = machine_of, Schedule(machine_of)
        if gpu_staging:
            self.schedule.limits = limits_of(machine_of, gpu_staging)
        self.sabotage = sabotage or (lambda rank, rounds: None)
        self.trees = {}  # the number of each reduction of two values; ranks' inputs come first
        self.documented = combined(range(len(machine_of)), machine_of, self.tree_of)

    def tree_of(self, trees):
        def number(*pair):
            return self.trees.setdefault(pair, len(self.machine_of) + len(self.trees))

        return reduce(number, trees)

    @without_collector()
    def run(self, call, dtype="float32"):
        self.width = np.dtype(dtype).itemsize
        self.partial_width = 4 if dtype == "float16" else self.width
        kind = reduction_of(MPI.SUM, np.dtype(dtype)) if isinstance(call, Reduction) else (0, 0)
        self.ranks = []
        for rank in range(len(self.machine_of)):
            fields = call.fields(rank) | {"in_place": call.in_place[rank], "reduction": kind}
            rounds = rounds_of(self.schedule, call.operation, rank, call.root, **fields)
            self.sabotage(rank, rounds)
            self.ranks.append(Rank(rank, call, rounds, self.schedule))
        self.posted = defaultdict(deque)  # (act, sender, receiver): messages that wait for a match
        self.messages, self.ready = [], deque(self.ranks)
        while self.ready:
            self.advance(self.ready.popleft())
        self.check_that_all_ended()
        for me in self.ranks:
            self.check_result(me, call)
        return Traffic(max(len(me.rounds) for me in self.ranks), self.messages)

    def advance(self, me):
        while not me.unmatched and me.round <= len(me.rounds):
            me.heard, operands = me.hearing, []
            for memory in me.areas:
                memory.sending.clear()
                memory.receiving.clear()
            me.round += 1
            for move in me.rounds[me.round - 1] if me.round <= len(me.rounds) else ():
                if move[0] == OPERAND:
                    operands.append(move[2:4])
                elif move[0] in (COPY, LOCAL_REDUCE):
                    (self.copy if move[0] == COPY else self.local_reduce)(me, operands, *move[2:7])
                    self.use_up(me, operands if move[0] == LOCAL_REDUCE and move[4] else [])
                    operands = []
                else:
                    self.post(me, *move[:5], *move[7:])
            if any(came < me.round for came in me.operands.values()):
                raise Flaw(f"misplaced: rank {me.rank} leaves an operand past round {me.round}")

    def use_up(self, me, operands):
        """A GPU never stores such an operand where the move says."""
        for area, offset in operands:
            if me.operands.pop((area, offset), None):
                parts = me.areas[area].parts
                del parts[me.areas[area].under(offset, offset + 1)]

    def post(self, me, act, peer, area, offset, nbytes, is_operand, landing):
        if is_operand and nbytes:
            me.operands[area, offset] = me.round
        if landing != NO_LANDING and nbytes and act == RECEIVE:
            grant = me.grants.setdefault(peer, offset - landing)
            if area != OUTPUT or grant != offset - landing:
                raise Flaw(f"misplaced: rank {peer}'s landings on rank {me.rank} fit no grant")
        if peer == me.rank or not 0 <= peer < len(self.ranks):
            raise Flaw(f"unmatched: rank {me.rank} has a message for rank {peer}")
        memory, start, end = me.take(area, offset, nbytes, act == RECEIVE)
        if nbytes:
            (memory.sending.add if act == SEND else memory.receiving.append)((start, end))
        ours = me, area, memory, start, end, landing
        pair = (me.rank, peer) if act == SEND else (peer, me.rank)
        if waiting := self.posted[SEND + RECEIVE - act, pair]:
            theirs = waiting.popleft()
            self.deliver(*((ours, theirs) if act == SEND else (theirs, ours)))
            theirs[0].unmatched -= 1
            if not theirs[0].unmatched:
                self.ready.append(theirs[0])
        else:
            self.posted[act, pair].append(ours)
            me.unmatched += 1

    def deliver(self, sent, received):
        sender, _, source, first, last, landing = sent
        receiver, area, target, start, end, expected = received
        if landing != expected:
            raise Flaw(f"misplaced: ranks {sender.rank} and {receiver.rank} differ on a landing")
        if (last - first, sender.round) != (end - start, receiver.round):
            raise Flaw(
                f"misordered: rank {sender.rank}'s {last - first} bytes of round {sender.round} "
                f"meet rank {receiver.rank}'s {end - start} of round {receiver.round}"
            )
        if start < end:
            target.write(start, end, source.read(first, last))
        receiver.hearing |= sender.heard
        self.messages.append((sender.rank, receiver.rank, end - start, area))

    def copy(self, me, operands, area, offset, nbytes, *_):
        (operand,) = operands
        source, first, last = me.take(*operand, nbytes, False)
        target, start, end = me.take(area, offset, nbytes, True)
        if source is target and first < end and start < last:
            raise Flaw(f"race: rank {me.rank} copies onto the source")
        target.write(start, end, source.read(first, last))

    def local_reduce(self, me, operands, area, offset, elements, from_partials, to_partials):
        if not elements:
            return
        read, written = (
            self.partial_width if p else self.width for p in (from_partials, to_partials)
        )
        forms = {PARTIAL} if from_partials else set()
        forms |= {GIVEN} if read == self.width else set()
        target, start, end = me.take(area, offset, elements * written, True)
        trees, positions = [], set()
        for operand in operands:
            source, first, last = me.take(*operand, elements * read, False)
            overlaps = source is target and first < end and start < last
            if overlaps and (first != start or last < end):
                raise Flaw(f"race: rank {me.rank} reduces into bytes that overlap an operand")
            (_, _, (form, tree), position), *others = source.read(first, last)
            positions.add(position)
            if others or form not in forms or position % read or len(positions) > 1:
                raise Flaw(f"misplaced: rank {me.rank} reduces unlike values in round {me.round}")
            trees.append(tree)
        value = PARTIAL if to_partials else FINAL, self.tree_of(trees)
        target.write(start, end, [(0, end - start, value, position // read * written)])

    def check_that_all_ended(self):
        stuck = [key for key, waiting in self.posted.items() if waiting]
        for act, pair in stuck:
            if not self.ranks[pair[act == SEND]].unmatched:
                raise Flaw(f"unmatched: a {Act(act).name} from rank {pair[0]} to rank {pair[1]}")
        if stuck:
            raise Flaw(f"deadlock: {stuck}")

    def check_result(self, me, call):
        output, wanted = me.areas[OUTPUT], Memory("the model", me.areas[OUTPUT].size)
        wanted.parts = me.given[:] if output is me.areas[INPUT] else []
        for source, (place, count, first) in call.expected(me.rank).items():
            if count:
                value = (FINAL, self.documented) if source == REDUCED else (GIVEN, source)
                wanted.write(place, place + count, [(0, count, value, first)])
        for start, end, value, zero in wanted.parts:
            if (found := output.read(start, end)) != [(0, end - start, value, zero + start)]:
                reordered = any(form == FINAL and tree != value[1] for *_, (form, tree), _ in found)
                raise Flaw(
                    f"{'wrong order' if reordered else 'misplaced'}: rank {me.rank} has {found} "
                    f"at byte {start}, not {value} from byte {zero + start}"
                )
        if len({sum(part[1] - part[0] for part in m.parts) for m in (output, wanted)}) > 1:
            raise Flaw(f"misplaced: rank {me.rank} has bytes between its blocks")
        must_hear = self.schedule.hears_all or call.operation == Operation.BARRIER
        is_met = max(self.machine_of) == 0  # the GPUs of one machine all exchange handshakes
        if must_hear and not is_met and me.heard != (1 << len(self.ranks)) - 1:
            raise Flaw(f"early: rank {me.rank} ends without having heard of every rank")
