"""A torch.distributed backend. Importing this starts MPI, and registers the name "sdmacoll"."""

from .._base.installation import check_installation, check_torch

check_torch()
check_installation()

from ._fsdp import use_all_gather  # noqa: E402
from ._memory import empty  # noqa: E402
from ._startup import init_process_group  # noqa: E402

__all__ = ["empty", "init_process_group", "use_all_gather"]
