"""asyncio listeners and endpoints over UCX, with ucxx's names. They neither need nor start MPI."""

from ._addresses import get_address
from ._context import ApplicationContext
from ._default import create_endpoint, create_listener, get_config, get_ucx_version, init, reset

__all__ = [
    "ApplicationContext",
    "create_endpoint",
    "create_listener",
    "get_address",
    "get_config",
    "get_ucx_version",
    "init",
    "reset",
]
