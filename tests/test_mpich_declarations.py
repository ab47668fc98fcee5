"""The start of MPICH's extended generalised request is declared as MPICH declares it."""

import re
import sys

from support.launch import ROOT, run, succeeded


def test_the_extended_generalised_request_matches_mpi_h(tmp_path):
    source = (ROOT / "sdmacoll" / "_core" / "runtime" / "grequests.pyx").read_text()
    typedefs = re.findall(r"^ctypedef (int \(\*\w+\)\(.*?\))", source, re.MULTILINE | re.DOTALL)
    assert len(typedefs) == 5
    ours = "".join(f"typedef {text};\n" for text in typedefs)
    ours = ours.replace("void* status", "MPI_Status* status")  # we never look inside one
    ours = ours.replace("void* handle", "MPI_Request* handle")
    program = f"#include <mpi.h>\n{ours}StartFunction start = MPIX_Grequest_start;\n"
    (tmp_path / "check.cpp").write_text(program)
    succeeded(run(["c++", "-fsyntax-only", f"-I{sys.prefix}/include", tmp_path / "check.cpp"]))
