"""The CPU reduce kernels."""

cimport numpy as cnp
from libcpp.vector cimport vector

from ..._base.reduction cimport (
    element_bytes, is_defined, kElementTypes, kReduceOps, partial_bytes)

cnp.import_array()


cdef extern from "reduce.h" namespace "sdmacoll" nogil:
    void native_reduce "sdmacoll::reduce"(Reduction reduction, const Fold& fold) noexcept
    const char* reduce_kernel_name(int index) noexcept
    void select_reduce_kernel(int index) noexcept


cdef void reduce(Reduction reduction, const Fold* fold) noexcept nogil:
    native_reduce(reduction, fold[0])


def kernels():
    """The names of the kernels that this CPU can run. The first is the default."""
    names = []
    while reduce_kernel_name(len(names)) != NULL:
        names.append(reduce_kernel_name(len(names)).decode())
    return names


def select_kernel(name):
    select_reduce_kernel(kernels().index(name))


cdef char* start_of(cnp.ndarray array, size_t nbytes) except? NULL:
    if not cnp.PyArray_ISONESEGMENT(array) or <size_t>cnp.PyArray_NBYTES(array) != nbytes:
        raise ValueError(
            f"a fold needs {nbytes} contiguous bytes, not {array.nbytes} with strides "
            f"{(<object>array).strides}")
    return <char*>cnp.PyArray_DATA(array)


def fold_arrays(reduction, sources, targets, *, int ranks=0, bint from_partials=False,
                bint to_partials=False, int streamed=0):
    """Folds the bytes of `sources`, from left to right, into each of `targets`.

    `reduction` is a pair of op and type. `ranks`, for AVG, defaults to the number of sources.
    """
    cdef Reduction how
    how.op, how.type = reduction
    if how.op >= kReduceOps or how.type >= kElementTypes or not is_defined(how):
        raise ValueError(f"there is no kernel for the reduction {reduction}")
    sources, targets = list(sources), list(targets)
    cdef size_t taken = partial_bytes(how) if from_partials else element_bytes(how)
    cdef size_t given = partial_bytes(how) if to_partials else element_bytes(how)
    cdef size_t elements = sources[0].nbytes // taken
    cdef vector[char*] starts
    for array in sources:
        starts.push_back(start_of(array, elements * taken))
    for array in targets:
        if not array.flags.writeable:
            raise ValueError("the target of a fold is read-only")
        starts.push_back(start_of(array, elements * given))
    cdef Fold fold
    fold.sources, fold.source_count = <const char**>starts.data(), len(sources)
    fold.targets, fold.target_count = starts.data() + fold.source_count, len(targets)
    fold.elements, fold.streamed, fold.ranks = elements, streamed, ranks or len(sources)
    fold.from_partials, fold.to_partials = from_partials, to_partials
    with nogil:
        reduce(how, &fold)
