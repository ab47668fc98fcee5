"""The table of UCX's functions, and its status codes as exceptions."""

import os

from . import library


cdef extern from "<dlfcn.h>":
    ctypedef struct Dl_info:
        const char* dli_fname
    int dladdr(const void*, Dl_info*)


cdef Calls table
cdef bint bound = False

CANCELED = UCS_ERR_CANCELED
TOO_LONG = UCS_ERR_MESSAGE_TRUNCATED
BUSY = UCS_ERR_BUSY
PEER_SILENT = UCS_ERR_ENDPOINT_TIMEOUT
FEATURES = {
    "tag": UCP_FEATURE_TAG, "stream": UCP_FEATURE_STREAM, "rma": UCP_FEATURE_RMA,
    "atomics": UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64, "wakeup": UCP_FEATURE_WAKEUP,
    "messages": UCP_FEATURE_AM}
ATOMICS = {
    "add": UCP_ATOMIC_OP_ADD, "and": UCP_ATOMIC_OP_AND, "or": UCP_ATOMIC_OP_OR,
    "xor": UCP_ATOMIC_OP_XOR, "swap": UCP_ATOMIC_OP_SWAP, "compare_swap": UCP_ATOMIC_OP_CSWAP}


class UcxError(OSError):
    """UCX refused a call. `status` is its code."""

    status = 0


cdef Calls* calls() except NULL:
    global bound
    cdef const char* missing
    if not bound:
        loaded = library.load()
        missing = table.bind(<void*><size_t>loaded._handle)
        if missing != NULL:
            raise library.NoUcxError(
                f"{loaded._name} lacks {missing.decode()}. Put UCX {kApiMajor}.{kApiMinor} or "
                "later on LD_LIBRARY_PATH.")
        bound = True
    return &table


cdef int check(int status, str action) except -1:
    if status >= 0:
        return 0
    message = f"UCX could not {action}: {status_text(status)}"
    if status == UCS_ERR_NO_MEMORY:
        raise MemoryError(message)
    error = UcxError(message)
    error.status = status
    raise error


def status_text(int status):
    return calls().ucs_status_string(status).decode()


def version():
    cdef unsigned major = 0, minor = 0, release = 0
    calls().ucp_get_version(&major, &minor, &release)
    return major, minor, release


def path():
    cdef Dl_info found
    dladdr(<void*>calls().ucp_get_version, &found)
    return os.path.realpath(os.fsdecode(<bytes>found.dli_fname))
