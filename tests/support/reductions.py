"""A NumPy model of the reduce kernels, and operands that are hard for them."""

import functools

import ml_dtypes
import numpy as np

# Both are in the order of reduction.h.
OPS = {
    "SUM": np.add,
    "PROD": np.multiply,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "LAND": np.logical_and,
    "LOR": np.logical_or,
    "LXOR": np.logical_xor,
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
    "AVG": np.add,
}
DTYPES = [np.dtype(code) for code in [*"bhiqBHIQ?e", ml_dtypes.bfloat16, *"fdFD"]]


def is_defined(op, dtype):
    kinds = {"SUM": "iufVc", "PROD": "iufVc", "MIN": "iubfV", "MAX": "iubfV", "AVG": "fVc"}
    return dtype.kind in kinds.get(op, "iub")


def partial_dtype(dtype):
    return np.dtype("f") if dtype.kind in "fV" and dtype.itemsize == 2 else dtype


def parts(array):
    return array.view(array.real.dtype) if array.dtype.kind == "c" else array


def operands(dtype, count, length, seed):
    """A mixture of ordinary numbers, any bits at all, and special values."""
    random = np.random.default_rng(seed)
    if dtype.kind == "b":
        return random.random((count, length)) < 0.6
    rows = random.integers(0, 256, (count, length * dtype.itemsize), np.uint8).view(dtype)
    numbers = parts(rows)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        special = np.array([0, 0, 0, 1, limits.min, limits.max, limits.max // 2 + 1], dtype)
    else:
        limits = ml_dtypes.finfo(numbers.dtype)
        sizes = [0, 0, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal]
        special = np.array([*sizes, *(-float(size) for size in sizes)], numbers.dtype)
        ordinary = random.random(numbers.shape[1]) < 0.5
        numbers[:, ordinary] = random.normal(size=(count, ordinary.sum()))
    chosen = random.random(numbers.shape) < 0.5 * (random.random(numbers.shape[1]) < 0.4)
    numbers[chosen] = random.choice(special, chosen.sum())
    return rows


def combined(op, a, b):
    if op == "PROD" and a.dtype.kind == "c":  # NumPy's own may be fused
        product = np.empty_like(a)
        product.real = a.real * b.real - a.imag * b.imag
        product.imag = a.real * b.imag + a.imag * b.real
        return product
    if op in ("MIN", "MAX"):  # NumPy's choice between 0 and -0 depends on the CPU
        return np.where(a == b, b, OPS[op](a, b))
    return OPS[op](a, b)


@np.errstate(all="ignore")
def expected_reduction(op, dtype, rows, ranks=None, to_partials=False):
    rows = np.asarray(rows).astype(bool if op[0] == "L" else partial_dtype(dtype))
    result = functools.reduce(functools.partial(combined, op), rows).copy()
    if dtype.kind in "fVc":
        numbers = parts(result)
        if op == "AVG" and not to_partials:
            numbers /= ranks or len(rows)
        numbers[np.isnan(numbers)] = np.nan
    return result.astype(partial_dtype(dtype) if to_partials else dtype)
