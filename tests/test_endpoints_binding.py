"""The UCX binding: its declarations, and the one-sided calls that endpoints do not use."""

import sys
import sysconfig

import pytest
from support.endpoints import LOOPBACK, OTHER_UCX
from support.launch import JOBS, ROOT, run, succeeded

pytestmark = pytest.mark.full

NATIVE = ROOT / "tests" / "native"
COMPILE = ["c++", "-std=c++17", f"-I{ROOT / 'csrc' / 'host'}"]


def test_the_declarations_match_the_real_headers():
    headers = f"-I{OTHER_UCX / 'include'}"
    succeeded(run([*COMPILE, headers, "-fsyntax-only", NATIVE / "ucx_declarations.cpp"]))


def test_one_sided_operations_without_the_gil(tmp_path):
    source = tmp_path / "ucx_user.cpp"
    cython = [sys.executable, "-m", "cython", "-3", "--cplus", "-I", ROOT]
    succeeded(run([*cython, NATIVE / "ucx_user.pyx", "-o", source]))
    options = ["-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
    succeeded(run([*COMPILE, *options, source, "-o", tmp_path / "ucx_user.so"]))
    for transport, folder in [("posix", ""), ("tcp", str(OTHER_UCX.resolve() / "lib"))]:
        env = LOOPBACK | {"PYTHONPATH": f"{tmp_path}:{ROOT}", "LD_LIBRARY_PATH": folder}
        output = succeeded(run([sys.executable, JOBS / "ucx_binding.py", transport], env=env))
        assert f"passed on {folder}" in output
