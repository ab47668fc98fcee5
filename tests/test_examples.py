import re
import sys

import pytest
from support.launch import ROOT, mpirun, run, succeeded
from support.references import CUDA, ROCM


@pytest.mark.parametrize("example", sorted(ROOT.glob("docs/examples/*.py")), ids=lambda p: p.stem)
def test_example_passes_its_own_check_on_our_transport(example):
    output = succeeded(mpirun(3, "-m", "mpi4py", example))
    assert "'mpi': 0}" in output
    assert "'shm': 0" not in output


FAILS_ON_ONE_RANK = """
def test_lopsided(comm):
    assert comm.rank == 0
    comm.Barrier()
"""


def test_the_page_on_testing_passes_and_a_failure_on_one_rank_ends_its_run(tmp_path):
    page = (ROOT / "docs" / "testing.md").read_text()
    for name, code in re.findall(r"In `(\S+)`:\s+```python\n(.*?)```", page, re.S):
        (tmp_path / name).write_text(code + FAILS_ON_ONE_RANK * name.startswith("test"))
    arguments = re.search("mpirun -np 2 python (.*)", page)[1].split()
    process = mpirun(2, *arguments, "--color=no", cwd=tmp_path, deadline=25)
    assert process.returncode == 1
    assert "1 failed, 1 passed" in process.stdout
    assert "assert 1 == 0" in process.stdout


COMPILE_AS_CUPY_DOES = """
import re, sys, sdmacoll
from sdmacoll._gpu.compiler import Compiler
vendor, library, architecture, example = sys.argv[1:]
compiler = Compiler(vendor, library)
options = [*compiler.options(architecture), f"-I{sdmacoll.get_include()}"]
compiler.options = lambda architecture: options
source = re.search('r\"""(.*?)\"""', open(example).read(), re.S)[1]
assert compiler.compile(source, architecture).startswith(b"\\x7fELF")
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("vendor", "library", "architecture"),
    [
        ("amd", ROCM / "lib" / "libhiprtc.so", "gfx942"),
        ("nvidia", CUDA / "lib" / "libnvrtc.so.13", "sm_90"),
    ],
)
def test_a_real_compiler_takes_the_fused_kernel(vendor, library, architecture):
    arguments = [vendor, library, architecture, ROOT / "docs/examples/gpu/fused_kernel.py"]
    succeeded(run([sys.executable, "-c", COMPILE_AS_CUPY_DOES, *arguments]))
