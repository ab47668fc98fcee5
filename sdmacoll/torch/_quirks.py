"""Where torch assumes that a backend is written in C++."""

import functools
import inspect
import itertools
import traceback
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._C._dynamo import eval_frame

Class = TypeVar("Class", bound=type)

_JOIN_DEPTH = 7  # frames, from here up to Join's


def untraced(cls: Class) -> Class:
    """Keeps torch.compile out of the methods. `torch.compiler.disable` would too, but it is slow
    to import, and adds microseconds to each call."""
    skip = eval_frame._FrameAction.SKIP
    for method in filter(inspect.isfunction, vars(cls).values()):
        eval_frame.set_code_exec_strategy(
            method.__code__, eval_frame._FrameExecStrategy(skip, skip)
        )
        vars(method)["_torchdynamo_disable"] = True
    return cls


def with_short_forms(method: Callable[..., Any]) -> Callable[..., Any]:
    """A group also takes such calls as `broadcast(tensor, root)`. torch's own method spells them
    out, and calls back with options."""
    native = getattr(c10d.ProcessGroup, method.__name__)
    options = method.__annotations__["opts"]

    @functools.wraps(method)
    def dispatch(*arguments: Any, **keywords: Any) -> Any:
        is_full = isinstance(keywords.get("opts", arguments[-1]), options)
        return (method if is_full else native)(*arguments, **keywords)

    return dispatch


def native_for_join(work: Any) -> Any:
    """DDP's `join` hands its Work to C++ and drops it, after which no Python method is found."""
    callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), _JOIN_DEPTH)
    if any(frame.f_code.co_name == "notify_join_context" for frame, _ in callers):
        return c10d._create_work_from_future(work.get_future())
    return work


def device_map_of(caller: FrameType) -> dict[str, str]:
    """torch does not tell a backend's factory about the others, but its caller knows."""
    for value in caller.f_locals.values():
        if isinstance(value, dist.BackendConfig):
            return dict(value.get_device_backend_map())
    return {}


def allow_monitored_barrier(backend: str) -> None:
    """torch's function refuses every backend but Gloo, by its name."""
    torchs = dist.monitored_barrier

    @functools.wraps(torchs)
    def monitored_barrier(
        group: Any = None, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> Any:
        ours = group or dist.group.WORLD
        if isinstance(ours, dist.ProcessGroup) and ours.name() == backend:
            return ours.monitored_barrier(timeout, wait_all_ranks)
        return torchs(group, timeout, wait_all_ranks)

    dist.monitored_barrier = dist.distributed_c10d.monitored_barrier = monitored_barrier
