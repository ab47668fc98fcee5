"""Imports, cimports and includes point down the table of layers in docs/architecture.md."""

import re
from pathlib import Path

from support.launch import ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text()
ROWS = re.findall(r"^\| (`.*?) \|", PAGE.partition("## Layers")[2].partition("\n## ")[0], re.M)
DEPTHS = {name: depth for depth, row in enumerate(ROWS) for name in re.findall("`(.*?)`", row)}
ONLY = {"sdmacoll/ucx": {"sdmacoll/_ucx", "sdmacoll/_gpu", "sdmacoll/_base"}}
FROM = re.compile(r"^ *from +(\.*)([\w.]*) +c?import +(\([^)]*\)|.*)", re.M)
WHOLE = re.compile(r"^ *c?import +(sdmacoll[\w.]*)", re.M)
HEADER = re.compile(r'(?:# *include|extern from) +"?["<]([\w./]+\.h)')


def layer_of(path):
    return "/".join(path.parts[: 3 if path.parts[1:2] == ("_core",) else 2])


def used_by(path, text):
    """The modules and headers of ours that it names."""
    for dots, module, names in FROM.findall(text):
        base = Path(path.parents[len(dots) - 1] if dots else "", *module.split("."))
        if base.parts[:1] == ("sdmacoll",):
            yield from (base / name for name in re.findall(r"(?:^|[(,])\s*(\w+)", names))
    yield from (Path(*name.split(".")) for name in WHOLE.findall(text))
    for name in HEADER.findall(text):
        for folder in (path.parent, "csrc/host", "csrc/include"):
            if (header := (ROOT / folder / name).resolve()).is_file():
                yield header.relative_to(ROOT.resolve())


def violations(path, text):
    """The package's own names, such as sdmacoll.Comm, and its commands are above every layer."""
    ours = layer_of(path)
    for used in used_by(path, text):
        theirs = layer_of(used)
        is_down = DEPTHS.get(theirs, -1) >= DEPTHS[ours] and theirs in ONLY.get(ours, DEPTHS)
        if not is_down and theirs not in (ours, "sdmacoll/__version__"):
            yield f"{path} uses {used}"


def test_every_folder_is_a_layer_and_uses_only_those_below():
    suffixes = {".py", ".pyi", ".pyx", ".pxd", ".h", ".cpp"}
    found = [*ROOT.glob("sdmacoll/*/**/*"), *ROOT.glob("csrc/*/**/*")]
    paths = [path.relative_to(ROOT) for path in found if path.suffix in suffixes]
    paths.remove(Path("sdmacoll/_core/__init__.py"))
    assert set(map(layer_of, paths)) == set(DEPTHS)
    assert [text for path in paths for text in violations(path, (ROOT / path).read_text())] == []


def test_each_way_of_reaching_up_is_seen():
    for path, line in [
        ("sdmacoll/_core/gpu/a.pyx", "from ..._api.comm cimport (\n    Comm)"),
        ("sdmacoll/_memory/a.py", "    from .. import _api as api"),
        ("sdmacoll/_core/rma/a.py", "from sdmacoll import Comm"),
        ("sdmacoll/_core/rma/a.py", "import sdmacoll"),
        ("sdmacoll/_core/runtime/a.pxd", "from ..call.operation cimport Call"),
        ("sdmacoll/_base/a.pxd", "cimport sdmacoll._core.runtime.wait"),
        ("sdmacoll/ucx/a.py", "from .._core.runtime.wait import now"),
        ("csrc/include/sdmacoll/a.h", '#include "bell.h"'),
        ("csrc/kernels/a.cpp", '#include "../host/bell.h"'),
    ]:
        assert len(set(violations(Path(path), line))) == 1, line
