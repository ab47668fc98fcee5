from ..._base.native cimport u64
from ..schedule.topology cimport Topology
from .rounds cimport Rounds


cdef u64 least_staging(const Topology* topology) noexcept
cdef void write_multi_node_reductions(Rounds rounds) noexcept
