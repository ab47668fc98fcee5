"""Turns tensors and reduce ops into what a Comm takes."""

from typing import Any

import numpy as np
import torch
from mpi4py import MPI
from torch.distributed import ReduceOp
from torch.utils.dlpack import to_dlpack

from .._base.average import AVG
from .._base.dlpack import view_capsule
from .._core.call.addresses import array_at
from .._core.call.reductions import TYPE_NAMES

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_OPS = {
    ReduceOp.SUM: MPI.SUM,
    ReduceOp.PREMUL_SUM: MPI.SUM,
    ReduceOp.AVG: AVG,
    ReduceOp.PRODUCT: MPI.PROD,
    ReduceOp.MIN: MPI.MIN,
    ReduceOp.MAX: MPI.MAX,
    ReduceOp.BAND: MPI.BAND,
    ReduceOp.BOR: MPI.BOR,
    ReduceOp.BXOR: MPI.BXOR,
}
_BOOL_OPS = {
    **dict.fromkeys((ReduceOp.SUM, ReduceOp.MAX, ReduceOp.BOR), MPI.LOR),
    **dict.fromkeys((ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.BAND), MPI.LAND),
    ReduceOp.BXOR: MPI.LXOR,
}
# By number, since hashing torch's enum takes as long as a small collective.
_BY_NUMBER = {kind.value: (op, _BOOL_OPS.get(kind)) for kind, op in _OPS.items()}
_NUMBERS = {getattr(torch, name) for name in TYPE_NAMES}
_PREMUL_SUM = ReduceOp.PREMUL_SUM.value
_dtypes: dict[torch.dtype, np.dtype[Any]] = {}


def op_of(op: ReduceOp, tensor: torch.Tensor) -> tuple[Any, Any]:
    """Also the factor by which each rank first multiplies its input, or None."""
    number = int(op.op)
    ours = _BY_NUMBER.get(number, (None, None))[tensor.dtype is torch.bool]
    if ours is None or tensor.dtype not in _NUMBERS:
        raise TypeError(f"{op.op} is not supported for {tensor.dtype}")
    return ours, op.__getstate__()[1] if number == _PREMUL_SUM else None


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that holds the elements."""
    if type(tensor) not in _PLAIN:
        if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
            return plain(tensor.trigger_wait())
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(
                f"a {type(tensor).__name__} is not supported, as it only wraps other tensors; pass "
                "a plain one, such as a DTensor's to_local()"
            )
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        kind = "nested" if tensor.is_nested else tensor.dtype if tensor.is_quantized else None
        raise TypeError(
            f"{kind or tensor.layout} tensors are not supported; pass a dense one, such as "
            "to_dense() gives. Only all_reduce takes sparse ones, in the COO layout"
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(f"tensors on {tensor.device} are not supported; use the CPU or a GPU")
    return tensor


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its memory is its elements in logical order, which ranks may lay out differently."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def flat(tensor: torch.Tensor) -> Any:
    """A dense tensor as a buffer. Its `numpy()` would forbid resizing it ever after."""
    if tensor.is_cuda:
        return tensor.detach().view(-1)
    dtype = _dtypes.get(tensor.dtype)
    if dtype is None:
        sample = torch.empty(1, dtype=tensor.dtype, device="cpu")
        dtype = _dtypes[tensor.dtype] = view_capsule(to_dlpack(sample)).dtype
    return array_at(tensor.data_ptr(), tensor.numel(), dtype, tensor)
