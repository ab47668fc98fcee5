"""Sizes as people type and read them."""

import re
from decimal import Decimal

_SIZE = re.compile(r"(\d[\d_]*(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def parse_size(text: str) -> int:
    """Read '8192', '4k', '1M' or '1.5GiB'. Suffixes are powers of 1024."""
    match = _SIZE.fullmatch(text.strip())
    if match:
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        value = Decimal(match[1]) * 1024**power
        if value == int(value):
            return int(value)
    raise ValueError(f"{text!r} is not a size: write a whole number such as 8192, 4k or 1M")


def format_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{count / 1024**power:.4g} {_UNITS[power]}"
