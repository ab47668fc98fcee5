"""asyncio listeners and endpoints over UCX, with ucxx's names. They neither need nor start MPI."""

from .. import __version__ as __version__
from . import exceptions, types
from ._addresses import get_address
from ._context import ApplicationContext
from ._endpoint import Endpoint
from ._listener import Listener
from .core import (
    continuous_ucx_progress,
    create_endpoint,
    create_endpoint_from_worker_address,
    create_listener,
    get_active_transports,
    get_config,
    get_ucp_context_info,
    get_ucp_worker,
    get_ucp_worker_info,
    get_ucx_address_from_buffer,
    get_ucx_version,
    get_worker_address,
    init,
    progress,
    recv,
    reset,
    stop_notifier_thread,
)

__all__ = [
    "ApplicationContext",
    "Endpoint",
    "Listener",
    "continuous_ucx_progress",
    "create_endpoint",
    "create_endpoint_from_worker_address",
    "create_listener",
    "exceptions",
    "get_active_transports",
    "get_address",
    "get_config",
    "get_ucp_context_info",
    "get_ucp_worker",
    "get_ucp_worker_info",
    "get_ucx_address_from_buffer",
    "get_ucx_version",
    "get_worker_address",
    "init",
    "progress",
    "recv",
    "reset",
    "stop_notifier_thread",
    "types",
]


def __getattr__(name: str) -> str:
    if name == "__ucx_version__":  # on demand, since importing must not load UCX
        return ".".join(map(str, get_ucx_version()))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
