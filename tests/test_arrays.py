"""sdmacoll.empty and zeros."""

import os
import random

import ml_dtypes
import numpy as np
import pytest
from support.data import block

import sdmacoll
from sdmacoll._memory.arenas import own_heap


def heap_bytes():
    return os.fstat(own_heap().file.fileno()).st_blocks * 512


@pytest.mark.parametrize("shape", [0, 7, np.int64(3), (), (2, 0), [3, 4], np.array([2, 5])])
@pytest.mark.parametrize("dtype", [float, "int8", "M8[s]", "(2,)f4", "i1,f8", ml_dtypes.bfloat16])
def test_like_numpy(shape, dtype):
    ours, theirs = sdmacoll.zeros(shape, dtype), np.zeros(shape, dtype)
    assert (type(ours), ours.shape, ours.dtype) == (np.ndarray, theirs.shape, theirs.dtype)
    assert ours.tobytes() == theirs.tobytes()
    assert ours.flags.writeable
    assert ours.flags.c_contiguous


@pytest.mark.parametrize(
    ("error", "message", "arguments", "options"),
    [
        (ValueError, r"\(2, -1\) has a negative", [(2, -1)], {}),
        (TypeError, "not 2.5", [2.5], {}),
        (TypeError, "dtype object", [3, object], {}),
        (ValueError, "not 'tpu'", [3], {"device": "tpu"}),
        (MemoryError, f"{2**50} bytes", [2**50, "uint8"], {}),
        (MemoryError, f"{2**83} bytes", [(2**40, 2**40)], {}),
    ],
)
def test_bad_requests(error, message, arguments, options):
    with pytest.raises(error, match=message):
        sdmacoll.empty(*arguments, **options)


def test_zeros_clears_reused_memory_and_views_keep_it():
    first = sdmacoll.empty(5000, "uint8")
    first[:] = block(5000, 0)
    address, view = first.ctypes.data, first[10:]
    del first
    assert not sdmacoll.zeros(5000, "uint8").any()
    assert np.array_equal(view, block(5000, 0)[10:])
    del view
    again = sdmacoll.zeros(5000, "uint8")
    assert again.ctypes.data == address
    assert not again.any()


def test_live_arrays_never_share_memory():
    generator, live = random.Random(0), {}
    for turn in range(600):
        if live and generator.random() < 0.45:
            born = generator.choice(list(live))
            assert np.array_equal(live[born], block(len(live.pop(born)), 0, born))
        else:
            live[turn] = sdmacoll.empty(int(2 ** generator.uniform(0, 20)), "uint8")
            live[turn][:] = block(len(live[turn]), 0, turn)
    assert all(np.array_equal(array, block(len(array), 0, born)) for born, array in live.items())


def test_pages_are_reserved_at_once_and_the_warm_pool_is_bounded():
    before = heap_bytes()
    arrays = [sdmacoll.empty(100 << 20, "uint8") for _ in range(4)]
    assert heap_bytes() - before >= 400 << 20
    for array in arrays:
        array[-1] = 1
    del arrays, array
    assert heap_bytes() <= 256 << 20
    again = [sdmacoll.zeros(100 << 20, "uint8") for _ in range(4)]
    assert not any(array[-1] for array in again)
