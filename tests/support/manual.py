"""The Python blocks of the README and the docs."""

import ast
import re
import textwrap

from .launch import ROOT

BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.M | re.S)


def kind_of(page, code):
    """Which test runs a block. Those on testing.md are files, which test_examples.py runs."""
    if page.stem in ("endpoints", "testing"):
        return page.stem
    return "torch" if "torch" in code else "gpu" if re.search('cupy|"gpu"|stream=', code) else "cpu"


def blocks(kind):
    """Compiled so that a traceback names the page and its line."""
    found = []
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            if kind_of(page, block[2]) == kind:
                code = "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
                found.append(compile(code, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT))
    assert found, f"the manual has no {kind} block"
    return found
