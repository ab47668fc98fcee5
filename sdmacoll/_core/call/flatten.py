"""Takes an MPI datatype apart into regular axes over irregular runs of bytes."""

from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

Axes = list[tuple[int, int]]  # (count, stride in bytes), the fastest first
Runs = NDArray[np.int64]  # rows of (offset, bytes)
Layout = tuple[Axes, Runs]


def flatten(datatype: MPI.Datatype, most_axes: int) -> Layout:
    axes, runs = _layout_of(datatype)
    excess = max(len(axes) - most_axes, 0)
    return axes[excess:], _joined(_spelled_out((axes[:excess], runs)))


def _layout_of(datatype: MPI.Datatype) -> Layout:
    if datatype.size == 0:
        return [], np.empty((0, 2), np.int64)
    if datatype.is_predefined:
        if datatype.size == datatype.extent:
            return [], np.array([[0, datatype.size]])
        value = datatype.size - MPI.INT.size  # a pair for MINLOC, whose int comes last
        return [], _joined(np.array([[0, value], [datatype.true_extent - MPI.INT.size, 4]]))
    inner, kind, facts = datatype.decode()
    try:
        if kind in ("STRUCT", "INDEXED", "HINDEXED", "INDEXED_BLOCK", "HINDEXED_BLOCK"):
            return [], _irregular(inner, kind, facts)
        if kind == "DARRAY":
            return [], _distributed(inner, facts)
        return _regular(inner, kind, facts)
    finally:
        for part in facts.get("datatypes", [inner]):
            part.free()


def _regular(inner: MPI.Datatype, kind: str, facts: dict[str, Any]) -> Layout:
    layout, step = _layout_of(inner), inner.extent
    if kind == "CONTIGUOUS":
        return _repeated(layout, facts["count"], step)
    if kind in ("VECTOR", "HVECTOR"):
        stride = facts["stride"] * (step if kind == "VECTOR" else 1)
        return _repeated(_repeated(layout, facts["blocklength"], step), facts["count"], stride)
    if kind == "SUBARRAY":
        dimensions = list(zip(facts["sizes"], facts["subsizes"], facts["starts"], strict=True))
        for size, length, first in dimensions[:: -1 if facts["order"] == MPI.ORDER_C else 1]:
            layout = _repeated((layout[0], layout[1] + [first * step, 0]), length, step)
            step *= size
    return layout


def _irregular(inner: MPI.Datatype, kind: str, facts: dict[str, Any]) -> Runs:
    places = np.array(facts["displacements"], np.int64)
    lengths = np.broadcast_to(
        facts.get("blocklength") or facts.get("blocklengths", 0), places.shape
    )
    if kind != "STRUCT":
        return _blocks(inner, places * (1 if kind.startswith("H") else inner.extent), lengths)
    parts = enumerate(facts["datatypes"])
    return _joined(
        np.concatenate([_blocks(it, places[at : at + 1], lengths[at : at + 1]) for at, it in parts])
    )


def _blocks(inner: MPI.Datatype, places: NDArray[Any], lengths: NDArray[Any]) -> Runs:
    """So many of the datatype in a row, at each of those offsets."""
    runs = _spelled_out(_layout_of(inner))
    if len(runs) == 1 and runs[0, 1] == inner.extent:
        return _joined(np.column_stack([places + runs[0, 0], lengths * inner.extent]))
    within = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return _joined(_at_each(runs, np.repeat(places, lengths) + within * inner.extent))


def _distributed(inner: MPI.Datatype, facts: dict[str, Any]) -> Runs:
    """This rank's part of an array that is dealt out in blocks, along each dimension."""
    runs, step = _spelled_out(_layout_of(inner)), inner.extent
    coordinates = np.unravel_index(facts["rank"], facts["psizes"])
    columns = facts["gsizes"], facts["distribs"], facts["dargs"], facts["psizes"], coordinates
    dimensions = list(zip(*columns, strict=True))
    for size, way, block, ranks, coordinate in dimensions[
        :: -1 if facts["order"] == MPI.ORDER_C else 1
    ]:
        if way == MPI.DISTRIBUTE_NONE or block == MPI.DISTRIBUTE_DFLT_DARG:
            block = 1 if way == MPI.DISTRIBUTE_CYCLIC else -(-size // ranks)
        indices = np.flatnonzero(np.arange(size) // block % ranks == coordinate)
        runs, step = _joined(_at_each(runs, indices * step)), step * size
    return runs


def _repeated(layout: Layout, count: int, stride: int) -> Layout:
    axes, runs = layout
    if not axes and len(runs) == 1 and runs[0, 1] == stride:
        return axes, runs * np.array([1, count], np.int64)
    return ([*axes, (count, stride)], runs) if count != 1 else layout


def _spelled_out(layout: Layout) -> Runs:
    axes, runs = layout
    for count, stride in axes:
        runs = _at_each(runs, np.arange(count) * stride)
    return runs


def _at_each(runs: Runs, offsets: NDArray[Any]) -> Runs:
    placed = np.tile(runs, (len(offsets), 1))
    placed[:, 0] += np.repeat(offsets, len(runs))
    return placed


def _joined(runs: Runs) -> Runs:
    """Without empty runs, and with each that follows on from the last made part of it."""
    runs = runs[runs[:, 1] > 0]
    if len(runs) < 2:
        return runs
    firsts = np.flatnonzero(np.append(True, runs[1:, 0] != runs[:-1].sum(axis=1)))
    return np.column_stack([runs[firsts, 0], np.add.reduceat(runs[:, 1], firsts)])
