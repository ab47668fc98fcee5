"""Puts calls, and the ways in which they disagree, into words."""

from typing import TypedDict

from .planner import Operation


class Fingerprint(TypedDict):
    sequence: int
    operation: int
    root: int
    total: int
    counts_digest: int
    own_bytes: int


_MOST_LISTED = 16
_CALLS = {
    Operation.BARRIER: "Barrier",
    Operation.BCAST: "Bcast of {total} bytes from root {root}",
    Operation.ALLGATHER: "Allgather of {own_bytes} bytes per rank",
    Operation.ALLGATHERV: "Allgatherv of {total} bytes in all, sending {own_bytes}",
    Operation.NEW_WINDOW: "window()",
    Operation.NEW_COMMUNICATOR: "Dup, Split or the like",
    Operation.DEVICE_CALL: "a collective on GPU arrays",
}


def describe(call: Fingerprint) -> str:
    return _CALLS[Operation(call["operation"])].format_map(call)


def describe_numbered(call: Fingerprint) -> str:
    return f"call {call['sequence']} ({describe(call)})"


def whereabouts(last_call: Fingerprint | None) -> str:
    if last_call is None:
        return ", which has made no call on this communicator"
    return f", which last entered {describe_numbered(last_call)}"


def mismatch(
    rank: int, ours: Fingerprint, peer: int, theirs: Fingerprint, counts: list[int]
) -> str:
    """`counts` are the bytes that we expect from each rank in the current call."""
    remedy = "Every rank must make the same calls in the same order, with equal sizes and roots"
    if ours["operation"] == theirs["operation"] == Operation.ALLGATHERV:
        listed = ", ".join(map(str, counts[:_MOST_LISTED])) + ", ..." * (len(counts) > _MOST_LISTED)
        remedy = (
            f"Rank {rank} expects blocks of [{listed}] bytes, {counts[peer]} of them from rank "
            f"{peer}. Every rank must pass the same receive counts"
        )
    return (
        f"ranks disagree on call {ours['sequence']}: rank {rank} made {describe(ours)}, but "
        f"rank {peer} made {describe(theirs)}. {remedy}."
    )


def layout_mismatch(call: Fingerprint, fortran_rank: int, c_rank: int) -> str:
    return (
        f"ranks disagree on the layout in {describe_numbered(call)}: the arrays have one shape, "
        f"but rank {fortran_rank}'s is in Fortran order and rank {c_rank}'s in C order, so the "
        "elements would be scrambled. Use one order on all ranks, as np.ascontiguousarray gives."
    )
