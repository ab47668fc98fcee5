"""One call of torch's: its tensors, and the Comm calls that carry it out."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from mpi4py import MPI
from torch import Tensor

from .._api.comm import Comm
from ._memory import staging
from ._tensors import flat, is_dense, op_of, plain

Step = tuple[str, tuple[Any, ...]]  # a blocking method of Comm, and its arguments


class TensorCall:
    """Every tensor is taken before anything is sent, so a bad one leaves the group usable."""

    __slots__ = ("copies", "on_gpu", "steps", "stream")

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.copies: list[tuple[Tensor, Tensor]] = []  # to make at the end: target, and flat source
        self.on_gpu: list[Tensor] = []  # all that it uses there
        self.stream: torch.cuda.Stream | None = None

    def add(self, method: str, *arguments: Any) -> None:
        self.steps.append((method, arguments))

    def source(self, tensor: Tensor, factor: Any = None) -> Any:
        tensor = self._take(tensor)
        if factor is not None:
            tensor = _scaled(tensor, factor)
        return self._flat(tensor) if is_dense(tensor) else self.joined([tensor])

    def target(self, tensor: Tensor, is_read: bool = False) -> Any:
        tensor = self._take(tensor)
        return self._flat(tensor) if is_dense(tensor) else self.split([tensor], is_read)

    def joined(self, tensors: Sequence[Tensor], factor: Any = None) -> Any:
        """A source that holds the tensors end to end."""
        whole, pairs = self._stage(tensors)
        _fill(pairs)
        return self._flat(whole if factor is None else _scaled(whole, factor))

    def split(self, tensors: Sequence[Tensor], is_read: bool = False) -> Any:
        """A target whose parts end up in the tensors."""
        whole, pairs = self._stage(tensors)
        for tensor in tensors:
            if any(
                n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            ):
                raise ValueError("an expanded tensor cannot be written to; pass its clone()")
        if is_read:
            _fill(pairs)
        self.copies += pairs
        return self._flat(whole)

    def reduced(self, tensor: Tensor, op: Any) -> tuple[Any, Any, Any]:
        """The arguments of a reduction whose result replaces its input."""
        ours, factor = op_of(op, tensor)
        send = MPI.IN_PLACE if factor is None else self.source(tensor, factor)
        return send, self.target(tensor, True), ours

    def make(self, comm: Comm, stream: torch.cuda.Stream | None) -> None:
        """With blocking calls, or on `stream`, which must be the current one."""
        for method, values in self.steps:
            if stream is None:
                getattr(comm, method)(*values)
            else:
                getattr(comm, method)(*values, stream=stream)
        if self.copies:
            _deliver(self.copies)

    def ending(self) -> Callable[[], None] | None:
        """What remains to do once the data has arrived, on any thread."""
        return partial(_deliver_later, self.copies, self.stream) if self.copies else None

    def _take(self, tensor: Tensor) -> Tensor:
        tensor = plain(tensor)
        if tensor.is_cuda:
            self.stream = torch.cuda.current_stream(tensor.device)
            self.on_gpu.append(tensor)
        return tensor

    def _flat(self, tensor: Tensor) -> Any:
        if self.stream is not None:
            self.on_gpu.append(tensor)
        return flat(tensor)

    def _stage(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        tensors = [self._take(tensor).detach() for tensor in tensors]
        counts = [tensor.numel() for tensor in tensors]
        whole = staging(sum(counts), tensors[0])
        return whole, list(zip(tensors, whole.split_with_sizes(counts), strict=True))


def _deliver(copies: list[tuple[Tensor, Tensor]]) -> None:
    with torch.inference_mode():  # the only mode in which every tensor may be written
        for tensor, part in copies:
            tensor.copy_(part.view(tensor.shape))


def _deliver_later(copies: list[tuple[Tensor, Tensor]], stream: torch.cuda.Stream | None) -> None:
    with torch.cuda.stream(stream) if stream is not None else nullcontext():  # it owns the staging
        _deliver(copies)
    if stream is not None:
        stream.synchronize()  # the waiter may go on to use any stream


def _fill(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, part in pairs:
        part.view(tensor.shape).copy_(tensor)


def _scaled(tensor: Tensor, factor: Any) -> Tensor:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise TypeError(f"PREMUL_SUM is not supported for {tensor.dtype}; use a floating type")
    if isinstance(factor, Tensor):
        factor = factor.detach().reshape(())  # as a scalar, it leaves the dtype alone
    return tensor.detach() * factor
