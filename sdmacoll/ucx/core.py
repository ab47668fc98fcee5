"""The process's default context, behind the package's functions."""

import asyncio
import gc
from collections.abc import Mapping
from typing import Any, SupportsIndex

from .._ucx import abi
from .._ucx.context import read_config
from . import _worker_address
from ._context import ApplicationContext, with_defaults
from ._endpoint import Endpoint
from ._listener import Handler, Listener
from ._worker_address import UCXAddress
from .exceptions import StateError

_ctx: ApplicationContext | None = None


def init(
    options: Mapping[str, object] | None = None,
    env_takes_precedence: bool = False,
    progress_mode: str | None = None,
    enable_delayed_submission: bool | None = None,
    enable_python_future: bool | None = None,
    connect_timeout: float | None = None,
    *,
    max_message_size: int | None = None,
    max_unread: int | None = None,
) -> None:
    """Make the default context. Without this call, its first use makes it."""
    global _ctx
    if _ctx is not None:
        raise StateError("UCX is initialised already; call reset() before init()")
    _ctx = ApplicationContext(
        with_defaults(options, env_takes_precedence),
        progress_mode,
        enable_delayed_submission,
        enable_python_future,
        connect_timeout,
        max_message_size=max_message_size,
        max_unread=max_unread,
    )


def reset() -> None:
    """Give up the default context, so that the next call makes a new one.

    It raises if listeners or endpoints are open. They go on working, and keep the old context.
    """
    global _ctx
    if _ctx is None:
        return
    driver = _ctx._driver
    if any(member.in_use for member in list(driver.members)):
        gc.collect()
    _ctx = None
    if used := [str(member) for member in list(driver.members) if member.in_use]:
        raise StateError(
            f"close these before reset(): {', '.join(used)}. Their context stays until they are "
            "closed and dropped, but is no longer the default"
        )
    driver.close()


def stop_notifier_thread() -> None:
    """Programs for ucxx call it before they exit. No thread here delays an exit, so it is empty."""


def get_ucx_version() -> tuple[int, int, int]:
    return abi.version()


def get_config() -> dict[str, str]:
    """UCX's options, without their UCX_ prefix. It makes no context."""
    return _ctx.config if _ctx else read_config(with_defaults(None))


def create_listener(
    callback_func: Handler,
    port: int | None = None,
    endpoint_error_handling: bool = True,
    connect_timeout: float | None = None,
    *,
    host: str | None = None,
    remote_memory: bool = False,
) -> Listener:
    """`ApplicationContext.create_listener` on the default context."""
    return _get_ctx().create_listener(
        callback_func,
        port,
        endpoint_error_handling,
        connect_timeout,
        host=host,
        remote_memory=remote_memory,
    )


async def create_endpoint(
    ip_address: str,
    port: int,
    endpoint_error_handling: bool = True,
    connect_timeout: float | None = None,
    *,
    remote_memory: bool = False,
) -> Endpoint:
    """`ApplicationContext.create_endpoint` on the default context."""
    return await _get_ctx().create_endpoint(
        ip_address, port, endpoint_error_handling, connect_timeout, remote_memory=remote_memory
    )


async def create_endpoint_from_worker_address(
    address: Any, endpoint_error_handling: bool = True
) -> Endpoint:
    """`ApplicationContext.create_endpoint_from_worker_address` on the default context."""
    return await _get_ctx().create_endpoint_from_worker_address(address, endpoint_error_handling)


def get_worker_address() -> UCXAddress:
    """The default context's address, for a peer's `create_endpoint_from_worker_address`."""
    return _get_ctx().worker_address


def get_ucx_address_from_buffer(buffer: Any, *, check: bool = True) -> UCXAddress:
    """An address from its bytes. Those of a ucxx worker have no checksum to `check`."""
    return _worker_address.from_buffer(buffer, check)


async def recv(buffer: Any, tag: SupportsIndex) -> Any:
    """`ApplicationContext.recv` on the default context."""
    return await _get_ctx().recv(buffer, tag)


def progress() -> bool:
    """Move what can be moved now, and return whether anything was. A running loop does it too."""
    return _get_ctx().worker.progress()


def continuous_ucx_progress(event_loop: asyncio.AbstractEventLoop | None = None) -> None:
    """`ApplicationContext.continuous_ucx_progress` on the default context."""
    _get_ctx().continuous_ucx_progress(event_loop)


def get_active_transports() -> set[str]:
    """The transports that the default context may use, such as "tcp" and "posix"."""
    return {name.partition("/")[0] for name in _get_ctx()._driver.context.transports()}


def get_ucp_context_info() -> str:
    return _get_ctx().ucp_context_info


def get_ucp_worker_info() -> str:
    return _get_ctx().ucp_worker_info


def get_ucp_worker() -> int:
    """The default context's ucp_worker_h."""
    return _get_ctx().ucp_worker


def _get_ctx() -> ApplicationContext:
    global _ctx
    if _ctx is None:
        _ctx = ApplicationContext()
    return _ctx
