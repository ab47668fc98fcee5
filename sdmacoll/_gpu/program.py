"""The shipped kernels as one self-contained source text."""

import re
from pathlib import Path

from .._base.installation import get_include, native_sources

_INCLUDE = re.compile(r'\s*#\s*include\s*(?:"(.+?)"|<(sdmacoll/.+?)>)')
_KERNEL = re.compile(r"^SDMACOLL_KERNEL\b[^;{]*?\b(sdmacoll_\w+)\s*\(", re.MULTILINE)


def source() -> str:
    """Every file of the kernels folder, with our headers pasted in once each.

    The compiler then reads no file, so this text is all that a cached result depends on.
    """
    seen: set[Path] = set()
    return "".join(_pasted(path, seen) for path in sorted(native_sources().glob("kernels/*.cpp")))


def kernel_names(text: str) -> list[str]:
    """A kernel is found if its line starts with SDMACOLL_KERNEL and its name with sdmacoll_."""
    return _KERNEL.findall(text)


def _pasted(path: Path, seen: set[Path]) -> str:
    if path.resolve() in seen:
        return ""
    seen.add(path.resolve())
    lines = [f'#line 1 "{path.name}"']
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        if include := _INCLUDE.match(line):
            name = include[1] or include[2]
            beside = path.parent / name
            header = beside if beside.is_file() else Path(get_include(), name)
            lines.append(f'{_pasted(header, seen)}#line {number + 1} "{path.name}"')
        else:
            lines.append("" if line.strip() == "#pragma once" else line)
    return "\n".join(lines) + "\n"
