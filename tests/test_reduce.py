"""The CPU reduce kernels against NumPy, bit for bit."""

import itertools

import numpy as np
import pytest
from support.arrays import Guarded
from support.reductions import DTYPES, OPS, expected_reduction, is_defined, operands, partial_dtype

from sdmacoll._transport.shm.reduce import kernels, reduce_arrays, select_kernel

HALVES = DTYPES[9:11]


@pytest.fixture(params=kernels(), autouse=True)
def kernel(request):
    select_kernel(request.param)
    yield
    select_kernel(kernels()[0])


def code(op, dtype):
    return list(OPS).index(op), DTYPES.index(dtype)


def placed(row, shift):
    room = Guarded(row.nbytes, shared=True, shift=shift)
    room.bytes[:] = row.view(np.uint8)
    return room


def test_every_op_type_length_and_alignment():
    shapes = [(1, 2), (3, 1), (37, 3), (600, 1), (2500, 5)]
    for turn, (op, dtype, (length, count)) in enumerate(itertools.product(OPS, DTYPES, shapes)):
        if not is_defined(op, dtype):
            with pytest.raises(ValueError, match="no kernel"):
                reduce_arrays(code(op, dtype), [np.zeros(1, dtype)], [])
            continue
        rows = operands(dtype, count, length, turn)
        shift = [0, 16, 3][turn % 3]
        sources = [placed(row, shift + 5 * rank) for rank, row in enumerate(rows)]
        targets = [placed(rows[0], shift), placed(rows[0], 1), sources[turn % count]]
        reduce_arrays(
            code(op, dtype),
            [source.bytes for source in sources],
            [target.bytes for target in targets],
            streamed=turn % 4,
        )
        expected = expected_reduction(op, dtype, rows).view(np.uint8)
        assert all(target.holds(expected) for target in targets), (op, dtype, length)


@pytest.mark.parametrize("dtype", [*HALVES, np.dtype("F")], ids=str)
def test_partial_values_are_neither_rounded_nor_divided(dtype):
    for op, length in itertools.product(OPS, [3, 1501]):
        if not is_defined(op, dtype):
            continue
        rows = operands(dtype, 5, length, length)
        first, second = np.empty((2, length), partial_dtype(dtype))
        result = np.empty(length, dtype)
        how = code(op, dtype)
        reduce_arrays(how, rows[:3], [first], to_partials=True, streamed=1)
        assert (
            first.tobytes() == expected_reduction(op, dtype, rows[:3], to_partials=True).tobytes()
        )
        reduce_arrays(how, rows[3:4], [second], to_partials=True)
        reduce_arrays(how, [first, second], [first], from_partials=True, to_partials=True)
        reduce_arrays(how, rows[4:], [second], to_partials=True)
        reduce_arrays(how, [first, second], [result], from_partials=True, ranks=5, streamed=1)
        assert result.tobytes() == expected_reduction(op, dtype, rows).tobytes(), op


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_16_bit_float_and_every_tie_between_two(dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    wide = np.empty(halves.size, "f")
    reduce_arrays(code("SUM", dtype), [halves], [wide], to_partials=True)
    assert wide.tobytes() == expected_reduction("SUM", dtype, [halves], to_partials=True).tobytes()
    with np.errstate(all="ignore"):
        ties = np.append(wide[:-1] / 2 + wide[1:] / 2, np.float32(65520))
    close = np.concatenate([ties.view("i") + step for step in (-1, 0, 1)]).view("f")
    rounded = np.empty(close.size, dtype)
    reduce_arrays(code("SUM", dtype), [close], [rounded], from_partials=True)
    assert rounded.tobytes() == expected_reduction("SUM", dtype, [close]).tobytes()


def test_many_sources_round_once():
    rows = np.ones((301, 70), HALVES[1])
    rows[0] = 256
    reduce_arrays(code("SUM", rows.dtype), rows, [rows[7]])
    assert (rows[7] == 556).all()


def test_arrays_that_do_not_fit_are_refused():
    how, row = code("SUM", np.dtype("f")), np.zeros(8, "f")
    for misfit in (row[:4], np.zeros(16, "f")[::2]):
        with pytest.raises(ValueError, match="needs 32 contiguous bytes"):
            reduce_arrays(how, [row], [misfit])
    with pytest.raises(ValueError, match="read-only"):
        reduce_arrays(how, [row], [np.frombuffer(bytes(32), "f")])
