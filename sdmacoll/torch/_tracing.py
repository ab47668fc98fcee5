"""Shows calls to torch's profiler and CommDebugMode. They watch its dispatcher, which a group
that is written in Python bypasses."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_OPS = {
    "all_gather": "allgather_",
    "all_gather_single": "_allgather_base_",
    "all_reduce": "allreduce_",
    "all_to_all": "alltoall_",
    "all_to_all_single": "alltoall_base_",
    "broadcast": "broadcast_",
    "gather": "gather_",
    "reduce": "reduce_",
    "reduce_scatter": "reduce_scatter_",
    "reduce_scatter_single": "_reduce_scatter_base_",
    "scatter": "scatter_",
}

is_profiling = torch.autograd._profiler_enabled
dispatch_modes = torch._C._len_torch_dispatch_stack


def traced(name: str, tensors: list[torch.Tensor], call: Callable[[], dist.Work]) -> dist.Work:
    if name in _OPS and (debug := sys.modules.get("torch.distributed.tensor.debug")):
        for mode in _get_current_dispatch_mode_stack():
            if isinstance(mode, debug.CommDebugMode):
                mode.__torch_dispatch__(_Done(getattr(torch.ops.c10d, _OPS[name])), ())
    with span(name, tensors):
        return call()


def span(name: str, tensors: list[torch.Tensor]) -> Any:
    return torch._C._profiler._RecordFunctionFast(f"sdmacoll:{name}", tensors)


class _Done:
    """One of torch's operators, with nothing left to do."""

    def __init__(self, operator: Any) -> None:
        self._overloadpacket = operator

    def __call__(self) -> None:
        pass

    def __str__(self) -> str:
        return str(self._overloadpacket.default)
