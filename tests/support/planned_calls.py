"""Calls for the plan checkers: each rank's buffers, and what must arrive in them."""

from dataclasses import dataclass
from itertools import accumulate, compress
from operator import add

from sdmacoll._core.call.operation import Operation

REDUCED = "all ranks, in order"  # the source of a reduction's result


def end_to_end(counts):
    return list(accumulate(counts[:-1], initial=0))


def extent(counts, offsets):
    return max(map(add, counts, offsets))


@dataclass(kw_only=True)
class Call:
    operation: Operation
    root: int = 0
    # By rank:
    in_place: list[bool]
    send_mapped: list[bool]
    recv_mapped: list[bool]

    def fields(self, rank):
        """Of the planner's Call."""
        raise NotImplementedError

    def buffers(self, rank):
        """The bytes to send, those of the receive buffer, and where the former are in it, if so."""
        raise NotImplementedError

    def expected(self, rank):
        """By source: where its bytes arrive, how many, and where they start in what it sends."""
        raise NotImplementedError

    def inline_blocks(self, rank, nbytes):
        """The start and length of each part of the send buffer that a header carries."""
        return [(0, nbytes)]


@dataclass(kw_only=True)
class Gathering(Call):
    """Barrier, Bcast and Allgather(v)."""

    counts: list[int]
    offsets: list[list[int]]

    def fields(self, rank):
        ours, usual = (
            compress(at, self.counts) for at in (self.offsets[rank], end_to_end(self.counts))
        )
        return {
            "total": sum(self.counts),
            "largest": max(self.counts),
            "counts": self.counts,
            "offsets": self.offsets[rank],
            "packed": list(ours) == list(usual),
        }

    def buffers(self, rank):
        inside = self.offsets[rank][rank] if self.in_place[rank] else None
        return self.counts[rank], extent(self.counts, self.offsets[rank]), inside

    def expected(self, rank):
        senders = compress(enumerate(self.counts), self.counts)
        return {peer: (self.offsets[rank][peer], count, 0) for peer, count in senders}


@dataclass(kw_only=True)
class Personalized(Call):
    """The first index is always the rank that passes the number."""

    send_counts: list[list[int]]
    send_offsets: list[list[int]]
    offsets: list[list[int]]

    def counts(self, rank):
        return [sent[rank] for sent in self.send_counts]

    def fields(self, rank):
        largest = max(self.counts(rank) + self.send_counts[rank])
        return {
            "total": largest * len(self.offsets) * (not self.operation.name.endswith("V")),
            "largest": largest,
            "counts": self.counts(rank),
            "offsets": self.offsets[rank],
            "send_counts": self.send_counts[rank],
            "send_offsets": self.send_offsets[rank],
        }

    def buffers(self, rank):
        sent = extent(self.send_counts[rank], self.send_offsets[rank])
        return sent, extent(self.counts(rank), self.offsets[rank]), None

    def expected(self, rank):
        return {
            peer: (self.offsets[rank][peer], count, self.send_offsets[peer][rank])
            for peer, count in enumerate(self.counts(rank))
            if not (peer == rank and self.in_place[rank])
        }

    def inline_blocks(self, rank, nbytes):
        blocks = list(zip(self.send_offsets[rank], self.send_counts[rank], strict=True))
        return blocks[:rank] + blocks[rank + 1 :]


@dataclass(kw_only=True)
class Reduction(Call):
    total: int
    counts: list[int]  # of each rank's result
    may_split: bool  # the root's choice, which real calls make by timing

    def starts(self):
        scatters = self.operation == Operation.REDUCE_SCATTER
        return end_to_end(self.counts) if scatters else [0] * len(self.counts)

    def fields(self, rank):
        return {
            "total": self.total,
            "largest": max(self.counts),
            "counts": self.counts,
            "offsets": self.starts(),
        }

    def buffers(self, rank):
        if self.in_place[rank]:
            return self.total, self.total, 0
        return self.total, self.counts[rank], None

    def expected(self, rank):
        return {REDUCED: (0, self.counts[rank], self.starts()[rank])}


def by_rank(size, send=False, recv=False, in_place=False):
    """`send`, `recv` and `in_place` are one value for all ranks, or a function that gives each."""
    values = {"send_mapped": send, "recv_mapped": recv, "in_place": in_place}
    return {
        name: [value() if callable(value) else value for _ in range(size)]
        for name, value in values.items()
    }


def call_of(operation, counts, root=0, **options):
    offsets, options = [end_to_end(counts)] * len(counts), by_rank(len(counts), **options)
    return Gathering(operation=operation, root=root, counts=counts, offsets=offsets, **options)


def bcast(size, nbytes, root, mapped=False):
    counts = [nbytes * (rank == root) for rank in range(size)]
    call = call_of(Operation.BCAST, counts, root, recv=mapped, in_place=True)
    call.send_mapped, call.offsets = call.recv_mapped, [[0] * size] * size
    return call


def allgather(size, nbytes, **options):
    return call_of(Operation.ALLGATHER, [nbytes] * size, **options)


def allgatherv(size, largest, generator, scattered, **options):
    counts = [generator.choice([0, 1, largest // 3, largest]) for _ in range(size)]
    call = call_of(Operation.ALLGATHERV, counts, **options)
    for rank in generator.sample(range(size), scattered):
        call.offsets[rank] = [(size - peer) * (largest + 5) for peer in range(size)]
    return call


def personalized(operation, size, count, root=0, **options):
    """`count` is the bytes in every block, or in a v-form a function that gives each block's."""

    def count_of(sender, receiver):
        ends = {"GA": receiver, "SC": sender, "AL": root}
        return (count() if callable(count) else count) * (ends[operation.name[:2]] == root)

    def layout(counts):
        if not callable(count):
            return end_to_end(counts) if all(counts) else [0] * size
        return end_to_end([count + 3 for count in counts[::-1]])[::-1]  # backwards, with gaps

    ranks = range(size)
    sent = [[count_of(sender, receiver) for receiver in ranks] for sender in ranks]
    return Personalized(
        operation=operation,
        root=root,
        send_counts=sent,
        send_offsets=list(map(layout, sent)),
        offsets=[layout([row[rank] for row in sent]) for rank in ranks],
        **by_rank(size, **options),
    )


def reduction(operation, counts, root=0, may_split=False, **options):
    """`counts` are the bytes of each rank's result."""
    total = sum(counts) if operation == Operation.REDUCE_SCATTER else max(counts)
    options = by_rank(len(counts), **options)
    options["in_place"] = [
        wish and (operation != Operation.REDUCE or rank == root)
        for rank, wish in enumerate(options["in_place"])
    ]
    return Reduction(
        operation=operation, root=root, total=total, counts=counts, may_split=may_split, **options
    )


def allreduce(size, nbytes, **options):
    return reduction(Operation.ALLREDUCE, [nbytes] * size, **options)


def reduce(size, nbytes, root, **options):
    counts = [nbytes * (rank == root) for rank in range(size)]
    return reduction(Operation.REDUCE, counts, root, **options)
