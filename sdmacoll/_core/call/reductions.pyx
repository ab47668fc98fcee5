"""From an op and a dtype or MPI datatype to the reduction that the kernels know."""

cimport numpy as cnp
from cpython.object cimport PyObject

from ..._base.reduction cimport (
    is_defined, kAvg, kBfloat16, kBool, kComplex128, kComplex64, kElementTypes, kFloat64, kMaxLoc,
    kMinLoc, kReduceOps)
from .datatypes cimport element_of

import numpy as np
from mpi4py import MPI

from ..._base.average import AVG
from ..._base.dlpack import BFLOAT16
from ..._base.errors import MpiTypeError, MpiValueError
from .datatypes import PREDEFINED, basic_type

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    bint is_native "PyArray_ISNBO"(char byteorder) noexcept


cdef enum:
    NUMBERS = 24  # NumPy's own type numbers are below this

# Both are in the order of reduction.h.
OP_NAMES = ("SUM", "PROD", "MIN", "MAX", "LAND", "LOR", "LXOR", "BAND", "BOR", "BXOR", "AVG")
TYPE_NAMES = (
    "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool",
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128")

cdef list ops = [AVG if name == "AVG" else getattr(MPI, name) for name in OP_NAMES]
cdef PyObject* op_identities[kReduceOps]
cdef int type_by_number[NUMBERS]
cdef dict type_by_identity = {}  # of those of mpi4py's constants that have been met
cdef PyObject* last_identity = NULL  # the last of those that a shortcut met, and its type
cdef int last_type
cdef object MINLOC = MPI.MINLOC, MAXLOC = MPI.MAXLOC
cdef dict PAIR_DATATYPES = {
    "int16": MPI.SHORT_INT, "int32": MPI.TWOINT, "int64": MPI.LONG_INT, "float32": MPI.FLOAT_INT,
    "float64": MPI.DOUBLE_INT}
cdef dict PAIRS = {id(it): TYPE_NAMES.index(name) for name, it in PAIR_DATATYPES.items()}
cdef object bfloat16_class = None  # ml_dtypes's, once it has been seen


cdef int type_named(name) except -1:
    return TYPE_NAMES.index(name) if name in TYPE_NAMES else kElementTypes


cdef int type_of_basic(datatype) except -1:
    if datatype == getattr(MPI, "BFLOAT16_T", None):
        return kBfloat16
    if datatype in (MPI.CHAR, MPI.WCHAR, MPI.PACKED):  # they have codes, but are not numbers
        return kElementTypes
    try:
        dtype = np.dtype(datatype.tocode())
    except (TypeError, ValueError):
        return kElementTypes
    return type_named(dtype.name) if dtype.itemsize == datatype.size else kElementTypes


cdef int fill_tables() except -1:
    cdef int i
    for i in range(kReduceOps):
        op_identities[i] = <PyObject*>ops[i]
    for i in range(NUMBERS):
        type_by_number[i] = type_named(cnp.PyArray_DescrFromType(i).name)
    return 0


fill_tables()


def op_name(int op):
    return [*OP_NAMES, "a program's own op", "MINLOC", "MAXLOC"][op]


def type_name(int type):
    return TYPE_NAMES[type] if type < kElementTypes else "a type that goes to MPI"


def pair_datatype(int type):
    return PAIR_DATATYPES[TYPE_NAMES[type]]


cdef int op_by_value(op) except -1:
    if not isinstance(op, MPI.Op):
        raise TypeError(f"op is {op!r}; expected an MPI.Op, such as MPI.SUM, or sdmacoll.AVG")
    if not op:
        raise MpiValueError(MPI.ERR_OP, "op is MPI.OP_NULL; was it freed?")
    return ops.index(op) if op.is_predefined and op in ops else kReduceOps


cdef int refuse_swapped(dtype) except -1:
    if not dtype.isnative:
        raise TypeError(
            f"cannot reduce dtype {dtype.str}, whose bytes are not in this machine's order; "
            "convert it with array.astype(array.dtype.newbyteorder('='))")
    return 0


cdef inline int type_of_dtype(cnp.dtype dtype) except -1:
    global bfloat16_class
    if not is_native(dtype.byteorder):
        refuse_swapped(dtype)
    if 0 <= dtype.type_num < NUMBERS and dtype.type_num != cnp.NPY_VOID:
        return type_by_number[dtype.type_num]
    if type(dtype) is bfloat16_class:
        return kBfloat16
    if dtype.type_num == cnp.NPY_VOID:
        refuse_swapped(dtype)
        return kBfloat16 if (<object>dtype).metadata == BFLOAT16.metadata else kElementTypes
    if (<object>dtype).name != "bfloat16":
        return kElementTypes
    bfloat16_class = type(dtype)
    return kBfloat16


cdef int type_of_datatype(datatype) except -1:
    known = type_by_identity.get(id(datatype))
    if known is not None:
        return known
    basic = basic_type(element_of(datatype).datatype)
    known = kElementTypes if basic is None else type_of_basic(basic)
    if id(datatype) in PREDEFINED:
        type_by_identity[id(datatype)] = known
    return known


cdef inline int op_by_identity(op) noexcept:
    cdef int index = 0
    while index < kReduceOps and op_identities[index] != <PyObject*>op:
        index += 1
    return index


cdef bint find_plain_reduction(op, void* dtype, Reduction* found) noexcept:
    """For one of mpi4py's constants on one of NumPy's own numbers. It raises nothing."""
    cdef int number = (<cnp.dtype>dtype).type_num
    if not (0 <= number < NUMBERS and is_native((<cnp.dtype>dtype).byteorder)):
        return False
    found.op, found.type = op_by_identity(op), type_by_number[number]
    return found.op < kReduceOps and found.type < kElementTypes and is_defined(found[0])


cdef bint is_datatype_of(datatype, void* dtype) noexcept:
    """Whether it is one of mpi4py's constants, for the same one of NumPy's own numbers."""
    global last_identity, last_type
    cdef int number = (<cnp.dtype>dtype).type_num
    if <PyObject*>datatype != last_identity:
        if id(datatype) not in PREDEFINED or not datatype or not datatype.handle:
            return False
        last_identity, last_type = <PyObject*>datatype, type_of_datatype(datatype)
    return 0 <= number < NUMBERS and last_type == type_by_number[number] != kElementTypes


cdef int find_reduction(op, element, Reduction* found) except -1:
    cdef int index = op_by_identity(op)
    if (op is MINLOC or op is MAXLOC) and (pair := PAIRS.get(id(element))) is not None:
        found.op, found.type = kMinLoc if op is MINLOC else kMaxLoc, pair
        return 1
    found.op = index if index < kReduceOps else op_by_value(op)
    if isinstance(element, cnp.dtype):
        found.type = type_of_dtype(<cnp.dtype>element)
    else:
        found.type = type_of_datatype(element)
    if found.op == kReduceOps:
        return 0
    if found.type == kElementTypes:
        return check_for_mpi(found.op, element)
    if not is_defined(found[0]):
        refuse(found[0], TYPE_NAMES[found.type])
    return 1


cdef int check_for_mpi(int op, element) except -1:
    """Raises for an op of ours on a type that MPI cannot reduce either."""
    cdef Reduction alike
    is_dtype = isinstance(element, cnp.dtype)
    name = element if is_dtype else element_of(element).datatype.name or "a mixed datatype"
    if is_dtype and element.char not in "gG":
        raise MpiTypeError(
            MPI.ERR_OP,
            f"{OP_NAMES[op]} is not defined for dtype {name}; convert or view the array as "
            "integers, floats or complex numbers, or use an op from MPI.Op.Create")
    if op == kAvg:
        raise TypeError(f"AVG is not available for {name}; use MPI.SUM, and divide the result")
    if is_dtype:
        alike.op, alike.type = op, kFloat64 if element.char == "g" else kComplex128
        if not is_defined(alike):
            refuse(alike, name)
    return 0


cdef int refuse(Reduction reduction, name) except -1:
    cdef Reduction other = reduction
    names = []
    for op in range(kReduceOps):
        other.op = op
        if is_defined(other):
            names.append(OP_NAMES[op])
    if reduction.type == kBool:
        remedy = "convert the array to numbers"
    elif reduction.op == kAvg:
        remedy = "convert the array to floats"
    elif reduction.type >= kComplex64:
        remedy = "reduce real numbers"
    else:
        remedy = "convert the array to integers or bool"
    raise MpiTypeError(
        MPI.ERR_OP,
        f"{OP_NAMES[reduction.op]} is not defined for {name}; {remedy}, or use one of "
        f"{', '.join(names)}")


def reduction_of(op, element):
    """The op and type for `reduce_arrays`, or None if the reduction goes to MPI."""
    cdef Reduction found
    return (found.op, found.type) if find_reduction(op, element, &found) else None
