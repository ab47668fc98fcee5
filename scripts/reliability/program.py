"""A seeded random program that checks each of its results against NumPy, without communicating."""

import random
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from mpi4py import MPI

import sdmacoll

SHORT, LONG = 1 << 8, 1 << 18  # the most elements in a block
BLANK = -1
# All data is slices of this, from places that depend on the step and the rank.
TABLE = np.frombuffer(random.Random(0).randbytes(4 * 4 * LONG), np.int32) >> 4 & 0x0FFFFFFF
OPS = [(MPI.SUM, np.add), (MPI.MAX, np.maximum), (MPI.BXOR, np.bitwise_xor)]
READY, DONE = 0, 1  # a window's signals


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Mix:
    """The shares of steps that are long, sleep first, or make a communicator or window."""

    long: float
    delayed: float
    set_ups: float


class Caller:
    """Makes every call into sdmacoll. The campaign's subclass injects its faults here."""

    def __init__(self):
        self.calls = 0

    def call(self, function, *arguments):
        self.calls += 1
        return function(*arguments)

    def set_up(self, function, *arguments, **options):
        return function(*arguments, **options)

    def between_calls(self):
        pass

    def holding(self, resource):
        return resource


class Program:
    def __init__(self, comm, seed, mix, caller):
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.mix, self.caller, self.call = mix, caller, caller.call
        self.common, self.own = random.Random(seed), random.Random(f"{seed} {comm.rank}")
        self.pending = []  # nonblocking collectives: each has a request and what to check
        self.buffers = []  # of this step
        self.salt, self.most, self.all_shared = 0, SHORT, False
        self.collectives = [
            *(self.barrier, self.bcast, self.allgather, self.gather, self.scatter, self.alltoall),
            *(self.allreduce, self.reduce, self.reduce_scatter),
        ]
        self.steps = [self.collective] * 7 + [self.message] * 2

    def run(self, steps):
        for _ in range(steps):
            self.step()
        self.finish_pending()

    def step(self, kind=None):
        common = self.common
        self.caller.between_calls()
        if self.own.random() < self.mix.delayed:
            time.sleep(10 ** self.own.uniform(-5, -2))
        self.salt, self.buffers = common.getrandbits(30), []
        self.most = LONG if common.random() < self.mix.long else SHORT
        self.all_shared = common.random() < (0.3 if self.most == LONG else 0.02)
        if kind:
            kind()
        elif common.random() < self.mix.set_ups:
            common.choice([self.on_a_new_communicator, self.with_a_new_window])()
        else:
            common.choice(self.steps)()

    @contextmanager
    def using_a_window(self):
        capacity = int(LONG ** self.common.uniform(0.5, 1))
        made = self.caller.set_up(self.comm.window, capacity + self.size, np.int32, signals=2)
        with self.caller.holding(made):
            before, transfers = self.steps, Transfers(self, made, capacity)
            self.steps = [*before, transfers.put, transfers.get, transfers.add]
            yield
            self.steps = before

    def with_a_new_window(self):
        with self.using_a_window():
            for _ in range(2):
                self.step(self.common.choice(self.steps[-3:]))

    def on_a_new_communicator(self):
        colours = [self.common.randrange(2) for _ in range(self.size)]
        if self.common.random() < 0.5:
            made = self.caller.set_up(self.comm.Dup)
        else:
            made = self.caller.set_up(self.comm.Split, colours[self.rank], self.rank)
        with self.caller.holding(made):
            mix = Mix(self.mix.long, self.mix.delayed, set_ups=0)
            Program(made, self.salt, mix, self.caller).run(4)

    # Data

    def count(self):
        return int(self.most ** self.common.random()) * (self.common.random() > 0.03)

    def counts(self, varied):
        return [self.count() for _ in range(self.size)] if varied else [self.count()] * self.size

    def block(self, count, owner, other=0):
        start = (self.salt + owner * 104_729 + other * 7_919) % (len(TABLE) - LONG)
        return TABLE[start : start + count]

    def array(self, content):
        """A buffer in this rank's own random form, with a blank element after it."""
        form = 0 if self.all_shared else self.own.random()
        allocate = sdmacoll.empty if form < (0.2 if self.most == LONG else 0.01) else np.empty
        stride = 2 if form > 0.97 else 1
        whole = allocate((len(content) + 1) * stride, np.int32)[::stride]
        whole[:-1], whole[-1] = content, BLANK
        self.buffers.append(whole)
        return whole[:-1]

    def result(self, expected, content=None):
        """Returns a buffer, and what `check` needs to see that it has become `expected`."""
        buffer = self.array(np.full(len(expected), BLANK, np.int32) if content is None else content)
        return buffer, (self.buffers[-1], expected)

    def check(self, what, whole, expected):
        if whole[-1] != BLANK:
            raise WrongResult(f"{what} wrote past its {len(expected)} elements")
        compare(what, whole[:-1], expected)

    def call_then_reuse(self, function, *arguments):
        """After an exception a program may refill its buffers, and no peer may then read them."""
        try:
            return self.call(function, *arguments)
        except Exception:
            for buffer in self.buffers:
                buffer[:] = BLANK
            raise

    # Collectives. Each returns its name, its arguments, and what to check if anything.

    def collective(self):
        name, arguments, outcome = self.common.choice(self.collectives)()
        if self.common.random() < 0.25:
            name = "I" + name.lower()
            self.pending.append((self.call(getattr(self.comm, name), *arguments), name, outcome))
        else:
            self.call_then_reuse(getattr(self.comm, name), *arguments)
            if outcome:
                self.check(name, *outcome)
        if self.pending and self.own.random() < 0.4:
            self.finish_pending()

    def finish_pending(self):
        self.own.shuffle(self.pending)
        way = self.own.random()
        if way < 0.1 and self.pending:
            self.call(MPI.Request.Waitall, [request for request, *_ in self.pending])
        while self.pending:
            request, name, outcome = self.pending.pop()
            if way < 0.8 or not self.call(request.Test):
                self.call(request.Wait)
            if outcome:
                self.check(name, *outcome)

    def root(self):
        return self.common.randrange(self.size)

    def barrier(self):
        return "Barrier", (), None

    def bcast(self):
        root = self.root()
        expected = self.block(self.count(), root)
        buffer, outcome = self.result(expected, expected if root == self.rank else None)
        return "Bcast", (buffer, root), outcome

    def gathering(self, name):
        varied = self.common.random() < 0.5
        counts = self.counts(varied)
        blocks = [self.block(count, rank) for rank, count in enumerate(counts)]
        recv, outcome = self.result(np.concatenate(blocks))
        send = self.array(blocks[self.rank])
        return name + "v" * varied, (send, [recv, counts] if varied else recv), outcome

    def allgather(self):
        return self.gathering("Allgather")

    def gather(self):
        root, (name, buffers, outcome) = self.root(), self.gathering("Gather")
        if root == self.rank:
            return name, (*buffers, root), outcome
        return name, (buffers[0], None, root), None

    def scatter(self):
        root, varied, send = self.root(), self.common.random() < 0.5, None
        counts = self.counts(varied)
        blocks = [self.block(count, root, rank) for rank, count in enumerate(counts)]
        if root == self.rank:
            send = self.array(np.concatenate(blocks))
            send = [send, counts] if varied else send
        recv, outcome = self.result(blocks[self.rank])
        return "Scatter" + "v" * varied, (send, recv, root), outcome

    def alltoall(self):
        varied, ranks, me = self.common.random() < 0.5, range(self.size), self.rank
        counts = [self.counts(True) for _ in ranks] if varied else [self.counts(False)] * self.size
        sent, received = counts[me], [row[me] for row in counts]
        send = self.array(np.concatenate([self.block(sent[to], me, to) for to in ranks]))
        recv, outcome = self.result(np.concatenate([self.block(received[r], r, me) for r in ranks]))
        if varied:
            return "Alltoallv", ([send, sent], [recv, received]), outcome
        return "Alltoall", (send, recv), outcome

    def reduction(self, count):
        """Returns the op, this rank's input, and the result."""
        op, function = self.common.choice(OPS)
        total = self.block(count, 0)
        for rank in range(1, self.size):
            total = function(total, self.block(count, rank))
        return op, self.block(count, self.rank), total

    def allreduce(self):
        op, ours, total = self.reduction(self.count())
        in_place = self.common.random() < 0.3
        recv, outcome = self.result(total, ours if in_place else None)
        return "Allreduce", (MPI.IN_PLACE if in_place else self.array(ours), recv, op), outcome

    def reduce(self):
        root, (op, ours, total) = self.root(), self.reduction(self.count())
        recv, outcome = self.result(total) if root == self.rank else (None, None)
        return "Reduce", (self.array(ours), recv, op, root), outcome

    def reduce_scatter(self):
        varied = self.common.random() < 0.5
        counts = [count // self.size for count in self.counts(varied)]
        op, ours, total = self.reduction(sum(counts))
        start, end = list(pairwise(accumulate(counts, initial=0)))[self.rank]
        recv, outcome = self.result(total[start:end])
        if varied:
            return "Reduce_scatter", (self.array(ours), recv, counts, op), outcome
        return "Reduce_scatter_block", (self.array(ours), recv, op), outcome

    # Messages

    def neighbours(self):
        distance = self.common.randrange(1, self.size) if self.size > 1 else 0
        return (self.rank - distance) % self.size, (self.rank + distance) % self.size

    def message(self):
        p2p, (left, right), counts = self.comm.p2p, self.neighbours(), self.counts(True)
        tag, way = self.salt, self.own.randrange(4)
        send = self.array(self.block(counts[self.rank], self.rank))
        recv, outcome = self.result(self.block(counts[left], left))
        source = MPI.ANY_SOURCE if self.own.random() < 0.2 else left
        if way == 0:
            self.call_then_reuse(p2p.Sendrecv, send, right, tag, recv, source, tag)
        elif way == 1:
            request = self.call(p2p.Irecv, recv, source, tag)
            self.call(p2p.Send, send, right, tag)
            self.call(request.Wait)
        else:
            request = self.call(p2p.Isend, send, right, tag)
            if way == 2:
                self.call(p2p.Probe, source, tag)
            self.call(p2p.Recv, recv, source, tag)
            self.call(request.Wait)
        self.check("a message", *outcome)


class Transfers:
    """A program's steps on a window: `capacity` elements, and then a counter for each rank."""

    def __init__(self, program, window, capacity):
        self.program, self.window, self.capacity = program, window, capacity
        self.call, self.heard, self.added = program.call, Counter(), Counter()

    def begin(self):
        count = min(self.program.count(), self.capacity)
        offset = self.program.common.randrange(self.capacity - count + 1)
        return *self.program.neighbours(), offset, self.window.local[offset : offset + count]

    def pass_on(self, signal, to, source, data=TABLE[:0], offset=0):
        self.call(self.window.put_signal, data, to, offset, signal)
        self.heard[source, signal] += 1
        self.call(self.window.wait_signal, source, self.heard[source, signal], signal)

    def put(self):
        program, (left, right, offset, local) = self.program, self.begin()
        self.pass_on(READY, left, right)
        data = program.array(program.block(len(local), program.rank))
        self.pass_on(DONE, right, left, data, offset)
        compare("put_signal", local, program.block(len(local), left))
        self.call(self.window.quiet)

    def get(self):
        program, (left, right, offset, local) = self.program, self.begin()
        local[:] = program.block(len(local), program.rank)
        self.pass_on(READY, left, right)
        buffer, outcome = program.result(program.block(len(local), right))
        self.call(self.window.get, buffer, right, offset)
        self.call(self.window.quiet)
        program.check("get", *outcome)
        self.pass_on(DONE, right, left)

    def add(self):
        peer, amount = self.program.neighbours()[1], self.program.own.randrange(1, 100)
        add = self.window.remote(peer).atomic_fetch_add
        old = self.call(add, self.capacity + self.program.rank, amount)
        if old != self.added[peer]:
            raise WrongResult(f"atomic_fetch_add returned {old}, not {self.added[peer]}")
        self.added[peer] += amount


def compare(what, got, expected):
    if got.tobytes() != expected.tobytes():
        wrong = np.flatnonzero(got != expected)
        raise WrongResult(
            f"{what} has {len(wrong)} of {len(expected)} elements wrong, from number {wrong[:1]}"
        )
