"""The table of environment settings. None of them changes a result."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Generic, TypeVar

from .sizes import parse_size

T = TypeVar("T")


@dataclass(frozen=True)
class Setting(Generic[T]):
    name: str
    default: str
    parse: Callable[[str], T]
    meaning: str

    def text(self) -> str:
        return os.environ.get(self.name) or self.default

    def get(self) -> T:
        try:
            return self.parse(self.text())
        except ValueError as error:
            raise ValueError(f"{self.name}={self.text()}: {error}") from None


def check_timeout(timeout: float) -> float:
    if not isinstance(timeout, Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if math.isnan(timeout) or timeout < 0:
        raise ValueError(f"timeout must be 0 or more seconds, not {timeout}; None waits for ever")
    return float(timeout)


def _seconds(text: str) -> float | None:
    return None if text.lower() == "none" else check_timeout(float(text))


def _limit(text: str) -> float:
    if (seconds := _seconds(text)) == 0:
        raise ValueError("expected more than 0 seconds, or none")
    return seconds or math.inf


def _switch(text: str) -> bool:
    if text not in ("0", "1"):
        raise ValueError("expected 0 or 1")
    return text == "1"


def _log_level(text: str) -> bool:
    if text not in ("off", "debug"):
        raise ValueError("expected off or debug")
    return text == "debug"


def _cache_folder(text: str) -> Path | None:
    if text == "auto":
        text = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "sdmacoll")
    text = os.path.expanduser(text)
    return None if text == "none" or text.startswith("~") else Path(text)  # "~": there is no home


def _network(text: str) -> str:
    if text not in ("auto", "ucx", "mpi"):
        raise ValueError("expected auto, ucx or mpi")
    return text


def _engine(text: str) -> str:
    if text not in ("auto", "hardware", "stores"):
        raise ValueError("expected auto, hardware or stores")
    return text


TIMEOUT = Setting(
    "SDMACOLL_TIMEOUT", "none", _seconds, "seconds that a wait may last when Comm has no timeout"
)
SILENCE = Setting(
    "SDMACOLL_SILENCE",
    "none",
    _limit,
    "seconds without an answer after which an off-node rank is lost",
)
NETWORK = Setting(
    "SDMACOLL_NETWORK", "auto", _network, "what carries calls between machines: auto, ucx or mpi"
)
LOG = Setting("SDMACOLL_LOG", "off", _log_level, "debug logs each choice and call")
CMA = Setting("SDMACOLL_CMA", "1", _switch, "0 stages ordinary arrays without process_vm_readv")
POOL = Setting("SDMACOLL_POOL", "256M", parse_size, "bytes of freed shared arrays kept for reuse")
HUGE_PAGES = Setting(
    "SDMACOLL_HUGE_PAGES", "1", _switch, "0 does not ask for huge pages for shared arrays"
)
CACHE = Setting("SDMACOLL_CACHE", "auto", _cache_folder, "folder for compiled GPU kernels, or none")
MAX_MESSAGE = Setting(
    "SDMACOLL_MAX_MESSAGE", "1G", parse_size, "bytes that an endpoint allocates for one receive"
)
ENGINE = Setting(
    "SDMACOLL_ENGINE", "auto", _engine, "what moves GPU arrays: auto, hardware or stores"
)
GPU_STAGING = Setting(
    "SDMACOLL_GPU_STAGING", "128M", parse_size, "bytes of GPU staging for each communicator"
)

ALL = (
    TIMEOUT,
    SILENCE,
    NETWORK,
    LOG,
    CMA,
    POOL,
    HUGE_PAGES,
    CACHE,
    ENGINE,
    GPU_STAGING,
    MAX_MESSAGE,
)
