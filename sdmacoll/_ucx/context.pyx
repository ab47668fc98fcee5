"""UCX's configuration, contexts and registered memory."""

from libc.stdio cimport fclose
from libc.stdlib cimport free
from posix.stdio cimport open_memstream

from . cimport abi
from .abi cimport calls, check

import re

from .abi import FEATURES, version
from .library import was_in_use
from .options import OWN_PREFIX, own_options

cdef dict MEMORY_TYPES = {
    "host": abi.UCS_MEMORY_TYPE_HOST, "cuda": abi.UCS_MEMORY_TYPE_CUDA,
    "cuda-managed": abi.UCS_MEMORY_TYPE_CUDA_MANAGED, "rocm": abi.UCS_MEMORY_TYPE_ROCM,
    "rocm-managed": abi.UCS_MEMORY_TYPE_ROCM_MANAGED}


cdef class Printout:
    """Collects what UCX prints to `file`."""

    def __cinit__(self):
        self.file = open_memstream(&self.start, &self.length)
        if self.file == NULL:
            raise MemoryError

    cdef str finish(self):
        fclose(self.file)
        try:
            return self.start[:self.length].decode(errors="replace")
        finally:
            free(self.start)


cdef class Config:
    """UCX_* variables, then SDMACOLL_UCX_* variables, then `overrides`; the last one wins."""

    cdef void* handle
    cdef dict changes

    def __cinit__(self, overrides):
        # Given our prefix, UCX would not apply it to the options of transports, such as TCP_*.
        check(calls().ucp_config_read(NULL, NULL, &self.handle), "read its UCX_* variables")
        own = own_options()
        self.changes = own | overrides
        for name, value in self.changes.items():
            key = name.removeprefix("TCP_") if version() < (1, 17) else name  # as it is known there
            if calls().ucp_config_modify(self.handle, key.encode(), value.encode()) < 0:
                given = OWN_PREFIX + name if own.get(name) == value else name
                raise ValueError(f"UCX refuses the option {given}={value}; see `ucx_info -f`")

    def __dealloc__(self):
        if self.handle != NULL:
            calls().ucp_config_release(self.handle)

    cdef dict values(self):
        cdef Printout text = Printout()
        calls().ucp_config_print(self.handle, text.file, NULL, abi.UCS_CONFIG_PRINT_CONFIG)
        return dict(re.findall(r"(?m)^UCX_(\w+)=(.*)$", text.finish())) | self.changes


def read_config(overrides):
    return Config(overrides).values()


def is_memory(dependant):
    return isinstance(dependant, Memory)


cdef class Context:
    def __init__(self, features, overrides):
        was_in_use()
        self.ucp = calls()
        self.dependants = set()
        cdef Config config = Config(overrides)
        cdef abi.ContextParams params
        params.field_mask = abi.UCP_PARAM_FIELD_FEATURES | abi.UCP_PARAM_FIELD_MT_WORKERS_SHARED
        params.features = sum([FEATURES[name] for name in set(features)])
        params.mt_workers_shared = True  # memory may be registered while a worker's thread runs
        self.config = config.values()
        check(
            self.ucp.ucp_init_version(
                abi.kApiMajor, abi.kApiMinor, &params, config.handle, &self.handle),
            f"start with TLS={self.config.get('TLS')} and "
            f"NET_DEVICES={self.config.get('NET_DEVICES')}")

    cdef void* opened(self) except NULL:
        if self.handle == NULL:
            raise ValueError("the UCX context is closed")
        return self.handle

    def info(self):
        cdef void* handle = self.opened()
        cdef Printout text = Printout()
        self.ucp.ucp_context_print_info(handle, text.file)
        return text.finish()

    def transports(self):
        return re.findall(r"(?m)^#\s+resource .* (\S+/\S+)$", self.info())

    def memory_types(self):
        cdef abi.ContextAttr found
        found.field_mask = abi.UCP_ATTR_FIELD_MEMORY_TYPES
        check(self.ucp.ucp_context_query(self.opened(), &found), "list its memory types")
        return [name for name, bit in MEMORY_TYPES.items() if found.memory_types >> bit & 1]

    def close(self):
        if self.handle != NULL:
            # Workers go first, so that no transfer can reach memory that is unmapped.
            for dependant in sorted(self.dependants, key=is_memory):
                dependant.close()
            self.ucp.ucp_cleanup(self.handle)
            self.handle = NULL


cdef class Memory:
    def __init__(self, Context context not None, size_t nbytes, size_t address=0):
        cdef abi.MemoryParams params
        cdef abi.MemoryAttr found
        if nbytes == 0:
            raise ValueError("cannot register 0 bytes")
        params.field_mask = (
            abi.UCP_MEM_MAP_PARAM_FIELD_ADDRESS | abi.UCP_MEM_MAP_PARAM_FIELD_LENGTH
            | abi.UCP_MEM_MAP_PARAM_FIELD_FLAGS)
        params.address, params.length = <void*>address, nbytes
        params.flags = 0 if address else abi.UCP_MEM_MAP_ALLOCATE
        check(
            context.ucp.ucp_mem_map(context.opened(), &params, &self.handle),
            f"register {nbytes} bytes")
        self.context = context
        context.dependants.add(self)
        found.field_mask = abi.UCP_MEM_ATTR_FIELD_ADDRESS
        check(context.ucp.ucp_mem_query(self.handle, &found), "locate registered memory")
        self.address, self.nbytes = address or <size_t>found.address, nbytes

    def pack(self):
        cdef void* packed = NULL
        cdef size_t length = 0
        if self.handle == NULL:
            raise ValueError("the memory is no longer registered")
        check(
            self.context.ucp.ucp_rkey_pack(self.context.handle, self.handle, &packed, &length),
            "pack a remote key")
        try:
            return (<char*>packed)[:length]
        finally:
            self.context.ucp.ucp_rkey_buffer_release(packed)

    def close(self):
        if self.handle != NULL:
            self.context.ucp.ucp_mem_unmap(self.context.handle, self.handle)
            self.handle = NULL
            self.context.dependants.discard(self)
