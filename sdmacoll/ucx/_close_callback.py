"""Runs what a user wants done when a connection has ended."""

import asyncio
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from ._connection import Connection

_log = logging.getLogger("sdmacoll.ucx")


class CloseCallback:
    def __init__(
        self,
        connection: Connection,
        function: Callable[..., object],
        args: Sequence[Any] | None,
        kwargs: Mapping[str, Any] | None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"callback_func must be a function, not {function!r}")
        if not isinstance(args, tuple | list | None):
            raise TypeError(f"cb_args must be a tuple or None, not {args!r}")
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(f"cb_kwargs must be a dict or None, not {kwargs!r}")
        self._driver, self._name = connection.driver, str(connection)
        self._function = functools.partial(function, *args or (), **kwargs or {})

    def __call__(self) -> None:
        """In a turn of its own where a loop runs, since it may close anything."""
        if loop := asyncio._get_running_loop():
            loop.call_soon(self._run)
        else:
            self._run()

    def _run(self) -> None:
        try:
            outcome = self._function()
            if inspect.isawaitable(outcome):
                self._driver.spawn(self._finish(outcome))
        except Exception:
            _log.exception("the close callback of %s failed", self._name)

    async def _finish(self, outcome: Awaitable[object]) -> None:
        try:
            await outcome
        except Exception:
            _log.exception("the close callback of %s failed", self._name)
