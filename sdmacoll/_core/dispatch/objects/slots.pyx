"""Puts an object into a slot of fixed size, and into further pieces if it is long.

What comes out equals what a round trip through MPI.pickle gives. Unless the program has changed
that, numbers and plain arrays need no pickle, small nests of built-in types take the quicker
marshal, and the large arrays in a pickle stay where they are.
"""

import pickle

cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_Next
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport Py_TYPE, PyObject
from libc.string cimport memcpy, memset

import numpy as np
from mpi4py import MPI

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    void copy_scalar "PyArray_ScalarAsCtype"(object scalar, void* target) noexcept
    object make_scalar "PyArray_Scalar"(void* data, cnp.dtype dtype, PyObject* base)


cdef extern from "marshal.h":
    object PyMarshal_WriteObjectToString(object value, int version)
    object PyMarshal_ReadObjectFromString(const char* data, Py_ssize_t nbytes)


cdef enum:
    MOST_AXES = 6
    MOST_MARSHALLED = 512  # objects in a nest, which also ends the walk of one that holds itself
    MARSHAL_VERSION = 4
    OUT_OF_BAND_BYTES = 32 << 10  # a shorter array costs less to copy than to send by itself

cdef object SETTINGS = MPI.pickle, dumps = pickle.dumps, loads = pickle.loads
cdef list DTYPES = [cnp.PyArray_DescrFromType(number) for number in range(cnp.NPY_CDOUBLE + 1)]
cdef dict SCALARS = {dtype.type: dtype.num for dtype in DTYPES if dtype.num != cnp.NPY_LONGDOUBLE}


@cython.final
cdef class Failure:
    """Travels in place of an object that could not be had, so that no rank waits in vain."""


cdef Failure failure_of(error, int rank, str doing):
    cdef Failure failure = Failure.__new__(Failure)
    failure.error = error
    failure.text = f"rank {rank} could not {doing}: {type(error).__name__}: {error}"
    return failure


cdef int count_standard(PyObject* field, void* count) except -1:
    (<int*>count)[0] += field == <PyObject*>dumps or field == <PyObject*>loads
    return 0


cdef inline bint is_standard() except -1:
    """MPI.pickle shows its two functions only to the garbage collector."""
    cdef int count = 0
    Py_TYPE(SETTINGS).tp_traverse(<PyObject*>SETTINGS, count_standard, &count)
    return count == 2


@cython.final
cdef class LargeArrays:
    cdef list pieces

    def __call__(self, buffer):
        """Returns whether the buffer stays in the pickle."""
        raw = buffer.raw()
        if raw.nbytes < OUT_OF_BAND_BYTES or not isinstance(memoryview(buffer).obj, np.ndarray):
            return True
        self.pieces = self.pieces or []
        self.pieces.append(np.frombuffer(raw, np.uint8))
        return False


cdef inline u64* shape_in(const Head* head) noexcept:
    return <u64*>(head + 1)


cdef u64 bytes_used(const Head* head) noexcept:
    return sizeof(Head) + head.axes * sizeof(u64) + head.word * (
        head.kind >= SCALAR and not head.is_long)


cdef cnp.ndarray bytes_in(bytes data):
    cdef cnp.npy_intp length = len(data)
    array = cnp.PyArray_SimpleNewFromData(1, &length, cnp.NPY_UINT8, <char*>data)
    cnp.set_array_base(array, data)
    return array


cdef list pack(obj, Head* head, u64 room):
    """Returns the pieces of a long object, or None."""
    cdef LargeArrays large = None
    memset(head, 0, sizeof(Head))
    room -= sizeof(Head)
    if type(obj) is Failure:
        head.kind, data = FAILED, (<Failure>obj).text.encode(errors="replace")[:room]
    elif not is_standard():
        head.kind, data = PICKLE, bytes(SETTINGS.dumps(obj))
    elif pack_number(obj, head):
        return None
    elif cnp.PyArray_CheckExact(obj) and is_plain(<cnp.ndarray>obj):
        return pack_array(<cnp.ndarray>obj, head, room)
    elif count_down(obj, MOST_MARSHALLED) >= 0:
        head.kind, data = MARSHAL, PyMarshal_WriteObjectToString(obj, MARSHAL_VERSION)
    elif (protocol := SETTINGS.PROTOCOL) == 5:
        large = LargeArrays.__new__(LargeArrays)
        head.kind, data = PICKLE, dumps(obj, protocol, buffer_callback=large)
    else:
        head.kind, data = PICKLE, dumps(obj, protocol)
    if large is not None and large.pieces:
        head.buffers = len(large.pieces)
        data += np.array(list(map(len, large.pieces)), np.uint64).tobytes()
    head.word = len(<bytes>data)
    if head.word <= room and not head.buffers:
        memcpy(head + 1, <char*><bytes>data, head.word)
        return None
    head.is_long = True
    return [bytes_in(data), *(large.pieces if head.buffers else ())]


cdef int count_down(obj, int left) noexcept:
    """By the objects in it. Below 0 if there are more, or if marshal would change one."""
    cdef Py_ssize_t position = 0
    cdef PyObject *key
    cdef PyObject *value
    kind = type(obj)
    if kind is str or kind is int or kind is float or kind is bool or kind is bytes or obj is None:
        return left - 1
    left -= 1
    if kind is dict:
        while left >= 0 and PyDict_Next(obj, &position, &key, &value):
            left = count_down(<object>value, count_down(<object>key, left))
    elif (kind is list or kind is tuple) and len(obj) <= left:
        for item in obj:
            if (left := count_down(item, left)) < 0:
                break
    else:
        return -1
    return left


cdef inline bint pack_number(obj, Head* head) except -1:
    cdef int overflow = 0
    cdef double real
    if type(obj) is float:
        head.kind, real = REAL, obj
        memcpy(&head.word, &real, sizeof(real))
    elif type(obj) is int:
        head.kind, head.word = INTEGER, PyLong_AsLongLongAndOverflow(obj, &overflow)
        return not overflow
    elif type(obj) is bool:
        head.kind, head.word = BOOLEAN, obj is True
    elif (number := SCALARS.get(type(obj))) is not None:
        head.kind, head.type_number = SCALAR, number
        head.word = (<cnp.dtype>DTYPES[number]).itemsize
        copy_scalar(obj, head + 1)
    else:
        return obj is None
    return True


cdef inline bint is_plain(cnp.ndarray array) except -1:
    """A read-only array is not, as a pickle keeps it so."""
    cdef int number = cnp.PyArray_TYPE(array)
    return (number <= cnp.NPY_CDOUBLE and cnp.PyArray_ISCARRAY(array)
            and cnp.PyArray_NDIM(array) <= MOST_AXES
            and (array.descr is DTYPES[number] or (<object>array.descr).metadata is None))


cdef list pack_array(cnp.ndarray array, Head* head, u64 room):
    cdef int axis
    head.kind, head.type_number, head.axes = ARRAY, cnp.PyArray_TYPE(array), cnp.PyArray_NDIM(array)
    head.word = cnp.PyArray_NBYTES(array)
    for axis in range(head.axes):
        shape_in(head)[axis] = cnp.PyArray_DIM(array, axis)
    if head.axes * sizeof(u64) + head.word > room:
        head.is_long = True
        return [array]
    memcpy(shape_in(head) + head.axes, cnp.PyArray_DATA(array), head.word)
    return None


cdef inline cnp.ndarray new_array(const Head* head):
    return cnp.PyArray_SimpleNew(head.axes, <cnp.npy_intp*>shape_in(head), head.type_number)


cdef list receive_pieces(const Head* head, fill):
    """Of a long object. `fill` receives each in turn."""
    pieces = [new_array(head) if head.kind == ARRAY else
              cnp.PyArray_SimpleNew(1, <cnp.npy_intp*>&head.word, cnp.NPY_UINT8)]
    fill(pieces[0])
    if head.buffers:
        for nbytes in np.frombuffer(pieces[0][head.word - head.buffers * sizeof(u64):], np.uint64):
            pieces.append(np.empty(nbytes, np.uint8))
            fill(pieces[-1])
    return pieces


cdef object unpack(const Head* head, list pieces, bint copies):
    """With `copies`, the pieces are still the sender's."""
    cdef Failure failure
    cdef double real = 0
    cdef const char* rest = <const char*>(shape_in(head) + head.axes)
    if head.kind == REAL:
        memcpy(&real, &head.word, sizeof(real))
        return real
    if head.kind == INTEGER:
        return <long long>head.word
    if head.kind == MARSHAL:
        return PyMarshal_ReadObjectFromString(
            <const char*>cnp.PyArray_DATA(pieces[0]) if head.is_long else rest, head.word)
    if head.kind == PICKLE:
        data = pieces[0] if head.is_long else rest[:head.word]
        if not is_standard():
            return SETTINGS.loads(memoryview(data))
        if not head.buffers:
            return loads(data)
        return loads(data, buffers=[it.copy() for it in pieces[1:]] if copies else pieces[1:])
    if head.kind == ARRAY and head.is_long:
        return pieces[0].copy() if copies else pieces[0]
    if head.kind == ARRAY:
        array = new_array(head)
        memcpy(cnp.PyArray_DATA(array), rest, head.word)
        return array
    if head.kind == SCALAR:
        return make_scalar(<void*>rest, DTYPES[head.type_number], NULL)
    if head.kind == FAILED:
        failure = Failure.__new__(Failure)
        failure.text = rest[:head.word].decode(errors="ignore")
        return failure
    return None if head.kind == NOTHING else head.word != 0
