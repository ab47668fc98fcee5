"""Calls for the plan checker: each rank's buffers, and what must arrive in them."""

from dataclasses import dataclass
from itertools import accumulate

from sdmacoll._core.planner import Operation

FOLDED = "all ranks, in order"  # the source of a reduction's result


def end_to_end(counts):
    return list(accumulate(counts[:-1], initial=0))


def extent(counts, offsets):
    return max(map(sum, zip(counts, offsets, strict=True)))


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
        places = zip(self.counts, self.offsets[rank], end_to_end(self.counts), strict=True)
        return {
            "total": sum(self.counts),
            "largest": max(self.counts),
            "counts": self.counts,
            "offsets": self.offsets[rank],
            "packed": all(not count or offset == usual for count, offset, usual in places),
        }

    def buffers(self, rank):
        inside = self.offsets[rank][rank] if self.in_place[rank] else None
        return self.counts[rank], extent(self.counts, self.offsets[rank]), inside

    def expected(self, rank):
        return {peer: (self.offsets[rank][peer], n, 0) for peer, n in enumerate(self.counts)}


@dataclass(kw_only=True)
class Personal(Call):
    """The first index is always the rank that passes the number."""

    send_counts: list[list[int]]
    send_offsets: list[list[int]]
    offsets: list[list[int]]

    def counts(self, rank):
        return [sent[rank] for sent in self.send_counts]

    def fields(self, rank):
        largest = max(self.counts(rank) + self.send_counts[rank])
        return {
            "total": largest * len(self.offsets) * (self.operation < Operation.GATHERV),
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
        return {FOLDED: (0, self.counts[rank], self.starts()[rank])}
