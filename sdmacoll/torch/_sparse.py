"""The sum of sparse tensors: each rank gathers all entries, and adds those of equal index."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import ReduceOp

Gather = Callable[[list[Tensor], Tensor], object]


def all_reduce_sparse(tensor: Tensor, op: ReduceOp, size: int, gather: Gather) -> None:
    if op != ReduceOp.SUM:
        raise TypeError(f"sparse tensors take only SUM, not {op.op}; pass to_dense()")
    own = tensor.detach().coalesce()
    form = torch.tensor([own._nnz(), own.sparse_dim(), hash(own.shape)], device=own.device)
    gather(forms := [torch.empty_like(form) for _ in range(size)], form)
    counts, *shapes = torch.stack(forms).T.tolist()
    if any(len(set(words)) > 1 for words in shapes):
        raise ValueError(
            f"the ranks' sparse tensors differ in shape or in sparse_dim; this rank's has "
            f"{tuple(own.shape)} and {own.sparse_dim()}"
        )
    wholes = []
    for entries in (own.indices().T, own.values()):
        wholes.append(entries.new_empty(sum(counts), *entries.shape[1:]))
        gather(list(wholes[-1].split(counts)), entries)
    with torch.no_grad(), torch.sparse.check_sparse_tensor_invariants(False):
        tensor.copy_(torch.sparse_coo_tensor(wholes[0].T, wholes[1], own.shape).coalesce())
