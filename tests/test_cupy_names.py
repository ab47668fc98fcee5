"""Every CuPy name that we use is in the real ROCm wheel, even on paths that no test runs.

Python modules are followed through their imports. A compiled module has a name if it holds that
string, which finds a wrong name but not a wrong signature.
"""

import ast
import functools
import re

import pytest
from support.launch import ROOT
from support.references import WHEELS

pytestmark = pytest.mark.full

STAND_IN = ROOT / "tests" / "simulated_gpu" / "site"
USERS = [*ROOT.glob("sdmacoll/**/*.py"), *ROOT.glob("docs/**/*.py"), *ROOT.glob("docs/*.md")]


def file_of(module):
    base = WHEELS.joinpath(*module.split("."))
    paths = [base / "__init__.py", base.with_suffix(".py"), *base.parent.glob(f"{base.name}.*.so")]
    return next((path for path in paths if path.exists()), None)


@functools.cache
def strings_in(path):
    return set(map(bytes.decode, re.findall(rb"[A-Za-z_]\w*", path.read_bytes())))


def home_of(module, name):
    """The module in which the name is defined, or None."""
    path = file_of(module)
    if not module.startswith("cupy"):
        return module
    if file_of(f"{module}.{name}"):
        return f"{module}.{name}"
    if path.suffix == ".so":
        # Cython compresses the names of variables, but CuPy's own Python may show them.
        usage = rf"\b{module.rpartition('.')[2]}\.{name}\b"
        is_used = re.search(usage, file_of("cupy.cuda").read_text())
        return module if is_used or name in strings_in(path) else None
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                wanted = name if alias.name == "*" else alias.name
                if (alias.asname or wanted) == name and (home := home_of(node.module, wanted)):
                    return home
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Name):
            is_binding = isinstance(getattr(node, "ctx", ast.Store()), ast.Store)
            if is_binding and name == getattr(node, "name", getattr(node, "id", None)):
                return module
    return None


def exists(dotted):
    module, *names = dotted.split(".")
    return all(module := home_of(module, name) for name in names)


def used_names():
    for path in USERS:
        text = path.read_text()
        yield from re.findall(r"\bcupy(?:\.\w+)+", text)
        for holder, name in re.findall(r"\b(_?nccl)\.(\w+)", text):
            yield f"cupy.cuda.nccl{'.NcclCommunicator' * (holder == '_nccl')}.{name}"


def stand_in_names():
    """The methods that our code calls on CuPy's objects are among these, since it runs on them."""
    for path in STAND_IN.glob("cupy/**/*.py"):
        module = ".".join(path.relative_to(STAND_IN).with_suffix("").parts)
        if path.stem == "_dlpack":
            continue
        module = re.sub(r"\._\w+$", "", module)
        for node in ast.parse(path.read_text()).body:
            for name in defined_by(node):
                if name == "__all__":
                    yield from (f"{module}.{item}" for item in ast.literal_eval(node.value))
                elif not name.startswith("_") and name != "CompileException":
                    yield f"{module}.{name}"
                if isinstance(node, ast.ClassDef) and name not in ("_Described", "_Current"):
                    members = [member for part in node.body for member in defined_by(part)]
                    yield from (f"{module}.{name}.{m}" for m in members if not m.startswith("_"))


def defined_by(node):
    if isinstance(node, ast.Assign):
        return [target.id for target in node.targets if isinstance(target, ast.Name)]
    return [node.name] if isinstance(node, ast.FunctionDef | ast.ClassDef) else []


@pytest.mark.parametrize(
    ("collect", "sample"),
    [
        (used_names, "cupy.cuda.nccl.NcclCommunicator.allGather"),
        (stand_in_names, "cupy.cuda.stream._BaseStream.begin_capture"),
    ],
)
def test_names_exist(collect, sample):
    names = set(collect())
    assert sample in names
    assert sorted(name for name in names if not exists(name)) == []


@pytest.mark.parametrize(
    "name",
    ["cupy.RawKernal", "cupy.cuda.Stream.start_capture", "cupy.cuda.nccl.NCCL_BYTE", "cupy.gpu.x"],
)
def test_a_wrong_name_is_found_out(name):
    assert exists("cupy.cuda.Stream.begin_capture")
    assert not exists(name)
