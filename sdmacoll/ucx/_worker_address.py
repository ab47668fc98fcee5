"""A worker's address as bytes that can be sent anywhere, and checked when they come back.

UCX takes an address without its length and trusts every byte. So ours end in a lifeline's name
and a checksum, which UCX never reaches: ucxx can use them as they are.
"""

import hashlib
from typing import Any

from . import _buffers, _lifeline
from .exceptions import UCXInvalidAddrError

_SEAL_BYTES = 8


class UCXAddress(bytes):
    """From `get_worker_address` or `get_ucx_address_from_buffer`. It can be pickled."""

    @property
    def length(self) -> int:
        return len(self)

    def tobytes(self) -> bytes:
        return bytes(self)


def _seal(packed: bytes) -> bytes:
    return hashlib.blake2b(packed, digest_size=_SEAL_BYTES).digest()


def sealed(packed: bytes, lifeline: bytes = _lifeline.NAMELESS) -> UCXAddress:
    return UCXAddress(packed + lifeline + _seal(packed + lifeline))


def lifeline_of(address: UCXAddress) -> bytes:
    return address[-_SEAL_BYTES - _lifeline.NAME.size : -_SEAL_BYTES]


def from_buffer(buffer: Any, check: bool = True) -> UCXAddress:
    data = bytes(_buffers.source(buffer))
    if not data:
        raise UCXInvalidAddrError("the address is empty; pass the bytes of get_worker_address()")
    if data[-_SEAL_BYTES:] == _seal(data[:-_SEAL_BYTES]):
        return UCXAddress(data)
    if check:
        raise UCXInvalidAddrError(
            f"these {len(data)} bytes are not an address from get_worker_address(); pass all of "
            "its bytes and no more. For the address of a ucxx worker, call "
            "get_ucx_address_from_buffer(buffer, check=False)"
        )
    return sealed(data)
