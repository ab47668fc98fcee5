"""torch's collectives in terms of a Comm's. Each function adds its steps to a TensorCall."""

import math
from collections.abc import Sequence
from typing import Any

from mpi4py import MPI
from torch import Tensor

from .._api.comm import Comm
from ._call import TensorCall
from ._tensors import op_of

Tensors = Sequence[Tensor]


def barrier(call: TensorCall, comm: Comm) -> None:
    call.add("Barrier")


def monitored_barrier(call: TensorCall, comm: Comm) -> None:
    """The second tells a latecomer that the others have given up."""
    call.add("Barrier")
    call.add("Barrier")


def broadcast(call: TensorCall, comm: Comm, tensors: Tensors, root: int) -> None:
    for tensor in tensors:
        call.add("Bcast", call.source(tensor) if comm.rank == root else call.target(tensor), root)


def all_reduce(call: TensorCall, comm: Comm, tensors: Tensors, op: Any) -> None:
    for tensor in tensors:
        call.add("Allreduce", *call.reduced(tensor, op))


def reduce(call: TensorCall, comm: Comm, tensors: Tensors, op: Any, root: int) -> None:
    for tensor in tensors:
        if comm.rank == root:
            call.add("Reduce", *call.reduced(tensor, op), root)
        else:
            ours, factor = op_of(op, tensor)
            call.add("Reduce", call.source(tensor, factor), None, ours, root)


def all_gather_single(call: TensorCall, comm: Comm, outputs: Tensors, inputs: Tensors) -> None:
    for output, part in zip(outputs, inputs, strict=True):
        _check_whole(comm, output, "output", part)
        call.add("Allgather", call.source(part), call.target(output))


def all_gather(call: TensorCall, comm: Comm, outputs: Sequence[Tensors], inputs: Tensors) -> None:
    for parts, own in zip(outputs, inputs, strict=True):
        counts = _counts(comm, parts, "output", own)
        if min(counts) == max(counts):
            call.add("Allgather", call.source(own), call.split(parts))
        else:
            call.add("Allgatherv", call.source(own), [call.split(parts), counts])


def sparse_all_reduce(
    call: TensorCall, comm: Comm, outputs: Sequence[Tensors], inputs: Tensors
) -> None:
    """One of its gathers, under the name that errors and profiles should show."""
    all_gather(call, comm, outputs, inputs)


def reduce_scatter_single(
    call: TensorCall, comm: Comm, outputs: Tensors, inputs: Tensors, op: Any
) -> None:
    for output, whole in zip(outputs, inputs, strict=True):
        _check_whole(comm, whole, "input", output)
        ours, factor = op_of(op, whole)
        call.add("Reduce_scatter_block", call.source(whole, factor), call.target(output), ours)


def reduce_scatter(
    call: TensorCall, comm: Comm, outputs: Tensors, inputs: Sequence[Tensors], op: Any
) -> None:
    for output, parts in zip(outputs, inputs, strict=True):
        counts = _counts(comm, parts, "input", output)
        ours, factor = op_of(op, output)
        call.add("Reduce_scatter", call.joined(parts, factor), call.target(output), counts, ours)


def gather(
    call: TensorCall, comm: Comm, outputs: Sequence[Tensors], inputs: Tensors, root: int
) -> None:
    for index, own in enumerate(inputs):
        whole = None
        if comm.rank == root:
            whole = call.split(_equal(comm, outputs[index], "output", own))
        call.add("Gather", call.source(own), whole, root)


def scatter(
    call: TensorCall, comm: Comm, outputs: Tensors, inputs: Sequence[Tensors], root: int
) -> None:
    for index, own in enumerate(outputs):
        whole = None
        if comm.rank == root:
            whole = call.joined(_equal(comm, inputs[index], "input", own))
        call.add("Scatter", whole, call.target(own), root)


def all_to_all_single(
    call: TensorCall,
    comm: Comm,
    output: Tensor,
    source: Tensor,
    output_rows: Sequence[int],
    input_rows: Sequence[int],
) -> None:
    _check_dtype(output, source)
    sent = _shares(comm, source, "input", input_rows)
    received = _shares(comm, output, "output", output_rows)
    # Never an Alltoall, since a peer may spell out the equal splits that this rank leaves out.
    call.add("Alltoallv", [call.source(source), sent], [call.target(output), received])


def all_to_all(call: TensorCall, comm: Comm, outputs: Tensors, inputs: Tensors) -> None:
    _check_length(comm, inputs, "input")
    own = inputs[comm.rank]
    sent, received = _counts(comm, inputs, "input", own), _counts(comm, outputs, "output", own)
    call.add("Alltoallv", [call.joined(inputs), sent], [call.split(outputs), received])


def send(call: TensorCall, comm: Comm, tensors: Tensors, peer: int, tag: int) -> None:
    for tensor in tensors:
        call.add("Send", call.source(tensor), _peer(comm, peer), _tag(tag))


def recv(call: TensorCall, comm: Comm, tensors: Tensors, peer: int | None, tag: int) -> None:
    source = MPI.ANY_SOURCE if peer is None else _peer(comm, peer)
    for tensor in tensors:  # a shorter message leaves the rest as it was
        call.add("Recv", call.target(tensor, True), source, _tag(tag))


def _peer(comm: Comm, peer: int) -> int:
    """MPI gives negative ranks and tags meanings that torch's callers do not intend."""
    if not 0 <= peer < comm.size:
        raise ValueError(f"the peer is {peer}, but the group has ranks 0 to {comm.size - 1}")
    return peer


def _tag(tag: int) -> int:
    if tag < 0:
        raise ValueError(f"the tag is {tag}, but tags are 0 or more")
    return tag


def _check_dtype(one: Tensor, other: Tensor) -> None:
    if one.dtype is not other.dtype:
        raise TypeError(f"the tensors must have one dtype, not {one.dtype} and {other.dtype}")


def _check_whole(comm: Comm, whole: Tensor, role: str, part: Tensor) -> None:
    _check_dtype(whole, part)
    if whole.numel() != comm.size * part.numel():
        raise ValueError(
            f"the {role} has {whole.numel()} elements, but needs {part.numel()} for each of "
            f"{comm.size} ranks"
        )


def _check_length(comm: Comm, items: Sequence[object], role: str) -> None:
    if len(items) != comm.size:
        raise ValueError(
            f"the {role} list has {len(items)} items, but needs one for each of {comm.size} ranks"
        )


def _counts(comm: Comm, parts: Tensors, role: str, own: Tensor) -> list[int]:
    _check_length(comm, parts, role)
    for part in parts:
        _check_dtype(part, own)
    counts = [part.numel() for part in parts]
    if counts[comm.rank] != own.numel():
        raise ValueError(
            f"this rank's tensor has {own.numel()} elements, but its place in the {role} list has "
            f"{counts[comm.rank]}"
        )
    return counts


def _equal(comm: Comm, parts: Tensors, role: str, own: Tensor) -> Tensors:
    counts = _counts(comm, parts, role, own)
    if min(counts) != max(counts):
        raise ValueError(f"the {role} tensors must have one size, not {counts} elements")
    return parts


def _shares(comm: Comm, tensor: Tensor, role: str, rows: Sequence[int]) -> list[int]:
    """The elements for each rank. No `rows` means equal ones."""
    length = tensor.shape[0] if tensor.ndim else 1
    rows = [int(count) for count in rows] or [length // comm.size] * comm.size
    _check_length(comm, rows, f"{role} split")
    if sum(rows) != length or min(rows) < 0:
        raise ValueError(f"the {role} has {length} rows, which do not split as {rows}")
    return [count * math.prod(tensor.shape[1:]) for count in rows]
