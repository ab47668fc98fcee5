"""The process group: the methods that torch calls, by torch's names."""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed import Work

from .._api.comm import Comm
from .._base.errors import Error
from . import _operations as operations
from ._call import TensorCall
from ._callback_threads import Route
from ._entry import DEVICES, NAME
from ._memory import empty, heap_allocator
from ._quirks import native_for_join, untraced, with_short_forms
from ._sparse import all_reduce_sparse
from ._streams import StreamWork
from ._tracing import dispatch_modes, is_profiling, traced
from ._work import HostWork, Pending, finished, renamed

Tensors = list[Tensor]
Operation = Callable[..., None]

_FINISHED = finished([])
_DEFAULTS = c10d.ReduceOptions()  # it has the fields of all other options: async, SUM and root 0


@untraced
class Group(dist.ProcessGroup):
    """It owns `comm`. `opts` are torch's options for each call."""

    def __init__(self, comm: Comm) -> None:
        super().__init__(comm.rank, comm.size)
        self.comm, self._is_destroyed = comm, False
        self._route = Route()
        self._starting = threading.RLock()  # futures' callbacks start calls too
        self._side: torch.cuda.Stream | None = None
        self._batch: list[Work] | None = None
        self._name = self._description = ""

    def stats(self) -> dict[str, int]:
        """This rank's finished calls on the group, by their path, as in `Comm.stats`."""
        return self.comm.stats()

    def _run(self, operation: Operation, is_async: bool, result: Tensors, *arguments: Any) -> Work:
        if is_profiling() or dispatch_modes():
            make = partial(self._make, operation, is_async, result, arguments)
            return traced(operation.__name__, result, make)
        return self._make(operation, is_async, result, arguments)

    def _make(
        self, operation: Operation, is_async: bool, result: Tensors, arguments: tuple[Any, ...]
    ) -> Work:
        call, comm = TensorCall(), self.comm
        try:
            if self._is_destroyed:
                raise Error("the process group has been destroyed")
            operation(call, comm, *arguments)
            if not is_async:
                call.make(comm, call.stream)
                return _FINISHED
            with self._starting:
                work = self._start(operation, call, result)
        except Exception as error:
            raise renamed(error, operation.__name__) from None
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _start(self, operation: Operation, call: TensorCall, result: Tensors) -> Work:
        name, is_message = operation.__name__, operation in (operations.send, operations.recv)
        if call.stream is None or is_message or not self.comm._connected().serves_gpus:
            owner = self.comm.p2p if is_message else self.comm
            requests = [getattr(owner, f"I{step.lower()}")(*values) for step, values in call.steps]
            pending = Pending(name, requests, call.ending())
            return HostWork(pending, result, None if is_message else self._route)
        if self._side is None:
            self._side = torch.cuda.Stream(call.stream.device)
        self._side.wait_stream(call.stream)
        with torch.cuda.stream(self._side):
            call.make(self.comm, self._side)
        gpu = self.comm._connected().calls.gpu  # None if the call had nothing to move
        return StreamWork(name, self._side, call.on_gpu, result, gpu.check if gpu else lambda: None)

    @with_short_forms
    def barrier(self, opts: c10d.BarrierOptions) -> Work:
        has_limit = opts.timeout > timedelta(0) and not opts.asyncOp
        work = self._run(operations.barrier, opts.asyncOp or has_limit, [])
        if has_limit:
            work.wait(opts.timeout)
        return work

    def monitored_barrier(
        self, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Every rank's TimeoutError names all the ranks that have not come."""
        usual = timedelta(seconds=self.comm._options.timeout or 0)
        if isinstance(timeout, float):  # which torch takes for seconds
            timeout = timedelta(seconds=timeout)
        self.set_timeout(usual if timeout is None else timeout)
        try:
            self._run(operations.monitored_barrier, False, [])
        finally:
            self.set_timeout(usual)

    @with_short_forms
    def broadcast(self, tensors: Tensors, opts: c10d.BroadcastOptions) -> Work:
        return self._run(operations.broadcast, opts.asyncOp, tensors, tensors, opts.rootRank)

    @with_short_forms
    def allreduce(self, tensors: Tensors, opts: c10d.AllreduceOptions) -> Work:
        if tensors and tensors[0].is_sparse:
            return self._sum_sparse(tensors, opts.reduceOp)
        work = self._run(operations.all_reduce, opts.asyncOp, tensors, tensors, opts.reduceOp)
        return work if work is _FINISHED else native_for_join(work)

    def _sum_sparse(self, tensors: Tensors, op: dist.ReduceOp) -> Work:
        def gather(parts: Tensors, own: Tensor) -> None:
            self._run(operations.sparse_all_reduce, False, parts, [parts], [own])

        for tensor in tensors:
            all_reduce_sparse(tensor, op, self.comm.size, gather)
        return finished(tensors)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        return self._run(operations.all_reduce, opts.asyncOp, tensors, tensors, opts.reduceOp)

    @with_short_forms
    def reduce(self, tensors: Tensors, opts: c10d.ReduceOptions) -> Work:
        arguments = tensors, opts.reduceOp, opts.rootRank
        return self._run(operations.reduce, opts.asyncOp, tensors, *arguments)

    @with_short_forms
    def allgather(
        self, outputs: list[Tensors], inputs: Tensors, opts: c10d.AllgatherOptions
    ) -> Work:
        return self._run(operations.all_gather, opts.asyncOp, _all(outputs), outputs, inputs)

    def allgather_coalesced(
        self, by_rank: list[Tensors], inputs: Tensors, opts: Any = _DEFAULTS
    ) -> Work:
        by_input = list(zip(*by_rank, strict=True))
        return self._run(operations.all_gather, opts.asyncOp, _all(by_rank), by_input, inputs)

    def all_gather_single(self, output: Tensor, source: Tensor, opts: Any = _DEFAULTS) -> Work:
        return self.all_gather_single_coalesced([output], [source], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS
    ) -> Work:
        return self._run(operations.all_gather_single, opts.asyncOp, outputs, outputs, inputs)

    @with_short_forms
    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: c10d.ReduceScatterOptions
    ) -> Work:
        arguments = outputs, inputs, opts.reduceOp
        return self._run(operations.reduce_scatter, opts.asyncOp, outputs, *arguments)

    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any = _DEFAULTS) -> Work:
        return self.reduce_scatter_single_coalesced([output], [source], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS
    ) -> Work:
        arguments = outputs, inputs, opts.reduceOp
        return self._run(operations.reduce_scatter_single, opts.asyncOp, outputs, *arguments)

    @with_short_forms
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: c10d.GatherOptions) -> Work:
        arguments = outputs, inputs, opts.rootRank
        return self._run(operations.gather, opts.asyncOp, _all(outputs), *arguments)

    @with_short_forms
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: c10d.ScatterOptions) -> Work:
        return self._run(operations.scatter, opts.asyncOp, outputs, outputs, inputs, opts.rootRank)

    def all_to_all_single(
        self,
        output: Tensor,
        source: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = _DEFAULTS,
    ) -> Work:
        arguments = output, source, output_rows, input_rows
        return self._run(operations.all_to_all_single, opts.asyncOp, [output], *arguments)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        return self._run(operations.all_to_all, opts.asyncOp, outputs, outputs, inputs)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._run(operations.send, True, tensors, tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int | None, tag: int) -> Work:
        return self._run(operations.recv, True, tensors, tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    # Older names, which torch still offers.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> Work:
        batch, self._batch = self._batch or [], None
        if batch and all(isinstance(work, StreamWork) for work in batch):
            return batch[-1].with_earlier(batch[:-1])

        def wait_for_all() -> None:
            for work in batch:
                work.wait()

        return HostWork(Pending("_coalescing_manager", [], wait_for_all), [], None)

    def shutdown(self) -> None:
        self._is_destroyed = True
        self.comm.Free()

    def abort(self) -> None:
        """Calls that wait, here or for this rank, raise."""
        self.comm._connected().close("aborted the process group", orderly=False)

    def set_timeout(self, timeout: timedelta) -> None:
        if not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
            raise ValueError(f"timeout must be a datetime.timedelta above 0, not {timeout!r}")
        self.comm._set_timeout(timeout.total_seconds())

    # torch asks a group's backend for these. This group is its own.

    supports_splitting = supports_coalescing = False

    def _get_backend(self, device: torch.device) -> Any:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(name) for name in DEVICES]

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return True

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return empty(size, dtype=dtype, device=device)

    @property
    def mem_allocator(self) -> Any:
        """For `torch.cuda.MemPool`, whose tensors peers can then map."""
        return heap_allocator()

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def _all(lists: list[Tensors]) -> Tensors:
    return [tensor for tensors in lists for tensor in tensors]
