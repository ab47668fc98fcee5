import pytest
from support.launch import ROOT, mpirun, succeeded


@pytest.mark.parametrize("example", sorted(ROOT.glob("docs/examples/*.py")), ids=lambda p: p.stem)
def test_example_passes_its_own_check_on_our_transport(example):
    output = succeeded(mpirun(3, "-m", "mpi4py", example))
    assert "'mpi': 0}" in output
    assert "'shm': 0" not in output
