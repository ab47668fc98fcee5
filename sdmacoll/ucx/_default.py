"""The process's default context, behind the package's functions."""

import gc
from collections.abc import Mapping

from .._ucx import abi
from .._ucx.context import read_config
from ._context import ApplicationContext, with_defaults
from ._endpoint import Endpoint
from ._listener import Handler, Listener

_context: ApplicationContext | None = None


def init(
    options: Mapping[str, object] | None = None,
    env_takes_precedence: bool = False,
    progress_mode: str | None = None,
    enable_delayed_submission: bool | None = None,
    enable_python_future: bool | None = None,
    connect_timeout: float | None = None,
    *,
    max_message_size: int | None = None,
) -> None:
    """Make the default context. Without this call, its first use makes it."""
    global _context
    if _context is not None:
        raise RuntimeError("UCX is initialised already; call reset() before init()")
    _context = ApplicationContext(
        with_defaults(options, env_takes_precedence),
        progress_mode,
        enable_delayed_submission,
        enable_python_future,
        connect_timeout,
        max_message_size=max_message_size,
    )


def reset() -> None:
    """Release the default context, once its listeners and endpoints are closed or dropped."""
    global _context
    if _context is None:
        return
    driver = _context._driver
    if any(member.in_use for member in list(driver.members)):
        gc.collect()
    if used := [str(member) for member in driver.members if member.in_use]:
        raise RuntimeError(f"close these before reset(): {', '.join(used)}")
    _context = None
    driver.close()


def get_ucx_version() -> tuple[int, int, int]:
    return abi.version()


def get_config() -> dict[str, str]:
    """UCX's options, without their UCX_ prefix. It makes no context."""
    return _context.config if _context else read_config(with_defaults(None))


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
    return _default().create_listener(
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
    return await _default().create_endpoint(
        ip_address, port, endpoint_error_handling, connect_timeout, remote_memory=remote_memory
    )


def _default() -> ApplicationContext:
    global _context
    if _context is None:
        _context = ApplicationContext()
    return _context
