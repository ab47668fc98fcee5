"""The tags on the wire, and the greeting that announces them. Both are ucxx's."""

import functools
import hashlib
import itertools
import operator
import secrets
import struct
from typing import SupportsIndex

UserTag = SupportsIndex | str | bytes | None

GREETING = struct.Struct("QQ")  # the tag that the sender receives on, and its digest

_MARK, _SERIAL_BITS = 0x5D3AC0, 40
_serials = itertools.count(secrets.randbits(_SERIAL_BITS))


class Tag(int):
    """A tag on the wire. Any integer does as well."""

    @property
    def value(self) -> int:
        return int(self)


def fresh() -> int:
    """A connection's tag. To ucxx it is any number; to us it shows that the peer is sdmacoll."""
    return _MARK << _SERIAL_BITS | next(_serials) % (1 << _SERIAL_BITS)


def is_ours(tag: int) -> bool:
    return tag >> _SERIAL_BITS == _MARK


@functools.lru_cache(1024)
def digest(*parts: int | str | bytes) -> int:
    text = repr(parts).encode()
    return int.from_bytes(hashlib.sha1(text, usedforsecurity=False).digest()[:8], "big")


def reserved(base: int, purpose: str) -> int:
    """A tag that no user's tag maps to."""
    return digest(base, "sdmacoll", purpose)


def shared(tag: object) -> int:
    """A tag that is used as it is, by the whole context."""
    try:
        number = operator.index(tag)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(
            f"with force_tag or on a context, tag must be an integer, not {tag!r}"
        ) from None
    if not 0 <= number < 1 << 64:
        raise ValueError(
            f"with force_tag or on a context, tag must be from 0 to 2**64 - 1, not {number}"
        )
    return number


def private(base: int, tag: UserTag) -> int:
    """A tag that belongs to the connection whose tag is `base`."""
    if tag is None:
        return base
    if isinstance(tag, str | bytes):
        return digest(base, tag)  # not through hash(), which differs between processes
    try:
        return digest(base, hash(operator.index(tag)))
    except TypeError:
        raise TypeError(f"tag must be an integer, a string, bytes or None, not {tag!r}") from None
