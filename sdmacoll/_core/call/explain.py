"""Puts calls, and the ways in which they disagree, into words."""

from collections.abc import Sequence
from typing import TypedDict

from ..._memory.processes import Process
from ..runtime.losses import name
from .operation import MemoryType, Operation, reduces
from .reductions import op_name, type_name
from .signatures import differ_in_type, dtype_name, is_mixture, order_name


class Fingerprint(TypedDict):
    sequence: int
    operation: int
    root: int
    memory_type: int
    op: int
    type: int
    total: int
    counts_digest: int
    own_bytes: int


# What a call may be a step of, by the first byte of its label.
LABELS = (
    "",
    *("bcast", "gather", "scatter", "allgather", "alltoall"),
    *("reduce", "allreduce", "scan", "exscan"),
    "a reduction with a program's own op",
    "Dup, Split or the like",
    "the profiler's comparison of times",
)
OBJECT_OPS = (
    *("SUM", "PROD", "MIN", "MAX", "LAND", "LOR", "LXOR", "BAND", "BOR", "BXOR"),
    *("MINLOC", "MAXLOC", "REPLACE", "NO_OP", "a program's own op"),
)

_MOST_LISTED = 16
_UNCONVERTED = (
    "but nothing is converted on the way. Use astype() first, or pass [array, MPI.BYTE] to move "
    "raw bytes on purpose"
)
_CALLS = {
    Operation.BARRIER: "Barrier",
    Operation.BCAST: "Bcast of {total} bytes from root {root}",
    Operation.ALLGATHER: "Allgather of {own_bytes} bytes per rank",
    Operation.ALLGATHERV: "Allgatherv of {total} bytes in all, sending {own_bytes}",
    Operation.NEW_WINDOW: "window()",
    Operation.NEW_COMMUNICATOR: "Dup, Split or the like",
    Operation.DEVICE_CALL: "its first collective on GPU arrays",
    Operation.MPI_REDUCTION: "a reduction whose op or datatype only MPI has",
    Operation.GATHER: "Gather of {own_bytes} bytes per rank to root {root}",
    Operation.SCATTER: "Scatter of {own_bytes} bytes per rank from root {root}",
    Operation.ALLTOALL: "Alltoall of {own_bytes} bytes per rank",
    Operation.GATHERV: "Gatherv to root {root}",
    Operation.SCATTERV: "Scatterv from root {root}",
    Operation.ALLTOALLV: "Alltoallv or Alltoallw",
    Operation.REDUCE: "Reduce ({reduction}) of {total} bytes to root {root}",
    Operation.ALLREDUCE: "Allreduce ({reduction}) of {total} bytes",
    Operation.REDUCE_SCATTER: "Reduce_scatter ({reduction}) of {total} bytes, keeping {own_bytes}",
}
_MEMORY_TYPES = {
    MemoryType.ON_HOST: "",
    MemoryType.ON_GPU: " on the GPU",
    MemoryType.ON_GPU_NONBLOCKING: " on the GPU, nonblocking",
}


def describe(call: Fingerprint) -> str:
    if call["op"] and not reduces(call["operation"]):
        return _describe_labelled(call)
    where = _MEMORY_TYPES[MemoryType(call["memory_type"])]
    reduction = f"{op_name(call['op'])} of {type_name(call['type'])}"
    return _CALLS[Operation(call["operation"])].format(**call, reduction=reduction) + where


def _describe_labelled(call: Fingerprint) -> str:
    text = LABELS[call["op"]]
    if text.endswith(("reduce", "scan")):
        text += f" ({OBJECT_OPS[call['type']]})"
    if text.endswith("op"):
        text += f" of {call['own_bytes']} bytes"
    elif text.startswith(LABELS[1:10]):
        text += " of objects"
    has_root = call["operation"] in (Operation.BCAST, Operation.GATHER, Operation.SCATTER)
    return f"{text} with root {call['root']}" if has_root and text[:3] != "all" else text


def describe_numbered(call: Fingerprint) -> str:
    number = f"call {call['sequence']}" if call["sequence"] else "a call"  # none before set-up
    return f"{number} ({describe(call)})"


def through_mpi(call: Fingerprint, rank: int) -> str:
    return f"{describe_numbered(call)} through MPI on rank {rank}"


def whereabouts(last_call: Fingerprint | None) -> str:
    if last_call is None:
        return ", which has made no call on this communicator"
    return f", which last entered {describe_numbered(last_call)}"


def mismatch(
    processes: Sequence[Process],
    rank: int,
    ours: Fingerprint,
    peer: int,
    theirs: Fingerprint,
    counts: list[int],
) -> str:
    """`counts` are the bytes that we expect from each rank in the current call."""
    remedy = "Every rank must make the same calls in the same order, with equal sizes and roots"
    if ours["memory_type"] != theirs["memory_type"] or Operation.DEVICE_CALL in (
        ours["operation"],
        theirs["operation"],
    ):
        remedy += (
            ", and all or none must receive into GPU memory. A rank that only sends goes by its "
            "sendbuf, so it needs a GPU array even for nothing"
        )
    elif ours["operation"] == theirs["operation"] == Operation.ALLGATHERV and counts:
        listed = ", ".join(map(str, counts[:_MOST_LISTED])) + ", ..." * (len(counts) > _MOST_LISTED)
        remedy = (
            f"Rank {rank} expects blocks of [{listed}] bytes, {counts[peer]} of them from rank "
            f"{peer}. Every rank must pass the same receive counts"
        )
    elif reduces(ours["operation"]) or reduces(theirs["operation"]):
        remedy += ", and a reduction needs the same op, element type and counts on all"
    return (
        f"ranks disagree on call {ours['sequence']}: rank {rank} made {describe(ours)}, but "
        f"rank {peer} made {describe(theirs)}. {remedy}. {_between(processes, rank, peer)}"
    )


def count_mismatch(
    processes: Sequence[Process],
    call: Fingerprint,
    sender: int,
    sent: int,
    receiver: int,
    expected: int,
) -> str:
    return (
        f"ranks disagree on {describe_numbered(call)}: rank {sender} sends {sent} bytes to rank "
        f"{receiver}, which expects {expected}. Each send count must equal its receiver's count; "
        "exchange the counts first if only the senders know them. "
        + _between(processes, sender, receiver)
    )


def signature_mismatch(
    processes: Sequence[Process],
    call: Fingerprint,
    sender: int,
    sent: int,
    receiver: int,
    wanted: int,
) -> str:
    what, text = _difference(sender, sent, receiver, wanted)
    return f"{what} in {describe_numbered(call)}: {text}. {_between(processes, sender, receiver)}"


def message_mismatch(tag: int, sender: int, sent: int, receiver: int, wanted: int) -> str:
    what, text = _difference(sender, sent, receiver, wanted)
    return f"{what} of a message with tag {tag}, which is dropped: {text}"


def conversion(sent: int, wanted: int) -> str:
    return f"sendbuf has dtype {dtype_name(sent)} and recvbuf {dtype_name(wanted)}, {_UNCONVERTED}"


def _difference(sender: int, sent: int, receiver: int, wanted: int) -> tuple[str, str]:
    if differ_in_type(sent, wanted):
        sends = f"rank {sender} sends {dtype_name(sent)}"
        if is_mixture(sent):
            sends = f"rank {sender} and the ranks whose blocks it passes on send several dtypes,"
        return "ranks disagree on the dtype", (
            f"{sends} and rank {receiver} receives {dtype_name(wanted)}, {_UNCONVERTED}"
        )
    return "ranks disagree on the layout", (
        f"the blocks have one shape, but rank {sender}'s travel in {order_name(sent)} and rank "
        f"{receiver}'s in {order_name(wanted)}, so the elements would be scrambled. Use one order "
        "on all ranks, as np.ascontiguousarray gives, or pass array.ravel('K') for memory order"
    )


def _between(processes: Sequence[Process], *ranks: int) -> str:
    return f"They are {' and '.join(name(rank, processes[rank]) for rank in ranks)}."
