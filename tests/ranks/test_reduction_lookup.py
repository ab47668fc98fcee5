"""Which reduction an op and a dtype or datatype mean."""

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI
from support.reductions import DTYPES, OPS, is_defined

import sdmacoll
from sdmacoll._base.dlpack import BFLOAT16
from sdmacoll._core.call.reductions import op_name, reduction_of, type_name

pytestmark = pytest.mark.mpi


def names(op, element):
    found = reduction_of(op, element)
    return found and (op_name(found[0]), type_name(found[1]))


def test_every_op_and_type():
    for name in OPS:
        op = sdmacoll.AVG if name == "AVG" else getattr(MPI, name)
        for dtype in DTYPES:
            if is_defined(name, dtype):
                assert names(op, dtype) == (name, dtype.name)
            else:
                with pytest.raises(TypeError, match=f"{name} is not defined for {dtype.name}; "):
                    reduction_of(op, dtype)


def test_other_spellings():
    pair = MPI.FLOAT.Create_vector(2, 1, 3)
    same = MPI.Datatype.Create_struct([1, 1], [0, 16], [pair, MPI.FLOAT])
    mixed = MPI.Datatype.Create_struct([1, 1], [0, 16], [pair, MPI.INT])
    spellings = [(MPI.LONG, "int64"), (MPI.BYTE, "uint8"), (MPI.C_BOOL, "bool"), ("d", "float64")]
    for element, name in [*spellings, (BFLOAT16, "bfloat16"), (same, "float32")]:
        assert names(MPI.Op(MPI.MAX), element) == ("MAX", name)
    for element in (mixed, MPI.LONG_DOUBLE, np.dtype("g"), MPI.DOUBLE_INT):
        assert names(MPI.SUM, element) is None
    assert names(MPI.MINLOC, MPI.DOUBLE_INT) == ("MINLOC", "float64")
    assert names(MPI.MINLOC, MPI.LONG_DOUBLE_INT) is None
    for datatype in (pair, same, mixed):
        datatype.Free()


def test_refusals():
    for dtype in ("V2", "M8[s]", "f4,f4", ml_dtypes.float8_e4m3fn):
        with pytest.raises(TypeError, match="SUM is not defined for dtype"):
            reduction_of(MPI.SUM, np.dtype(dtype))
    for op, element, message in [
        (MPI.SUM, np.dtype("f").newbyteorder(), "not in this machine's order"),
        (MPI.BOR, np.dtype("g"), "BOR is not defined"),
        (sdmacoll.AVG, MPI.LONG_DOUBLE, "use MPI.SUM, and divide"),
        (max, MPI.INT, "expected an MPI.Op"),
    ]:
        with pytest.raises(TypeError, match=message):
            reduction_of(op, element)
    with pytest.raises(ValueError, match="OP_NULL"):
        reduction_of(MPI.OP_NULL, MPI.INT)
