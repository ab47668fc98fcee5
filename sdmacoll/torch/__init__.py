"""A torch.distributed backend. Importing this registers the name "sdmacoll", and starts no MPI."""

from .._base.installation import check_torch

check_torch()

from ._entry import empty, init_process_group, use_all_gather  # noqa: E402

__all__ = ["empty", "init_process_group", "use_all_gather"]
