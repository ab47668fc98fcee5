"""NumPy arrays over memory that is known by its address."""

cimport numpy as cnp
from cpython.ref cimport Py_INCREF, PyObject

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    cnp.ndarray new_array "PyArray_NewFromDescr"(
        type subtype, cnp.dtype stolen, int ndim, cnp.npy_intp* shape, cnp.npy_intp* strides,
        void* data, int flags, PyObject* parent)


def array_at(size_t address, cnp.npy_intp count, cnp.dtype dtype not None, owner):
    """A flat, writable array, which keeps `owner` alive."""
    if count and not address:
        raise ValueError(f"an array of {count} elements has no memory; its storage was freed")
    Py_INCREF(dtype)
    array = new_array(
        cnp.ndarray, dtype, 1, &count, NULL, <void*>address if count else NULL,
        cnp.NPY_ARRAY_WRITEABLE if count else 0, NULL)
    if count:
        cnp.set_array_base(array, owner)
    return array
