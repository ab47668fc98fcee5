"""Runs the suite in ranks/. Importing torch is slow, so there are few jobs."""

import os
import re
import sys

import pytest
from support.launch import JOBS, ROOT, mpirun, run, succeeded

pytestmark = pytest.mark.full

SUITE = "tests/pytorch/ranks"
ON_GPU = f"{SUITE}/test_torch_on_gpu.py"


def run_suite(ranks, *selection, **placement):
    arguments = ["-m", "mpi4py", "-m", "pytest", "--with-mpi", "-xq"]
    arguments += ["--color=no", "-p", "no:cacheprovider", *selection]
    env = {"GLOO_SOCKET_IFNAME": "eth0" if "hosts" in placement else "lo"}
    output = succeeded(mpirun(ranks, *arguments, env=env, deadline=300, **placement))
    assert len(re.findall(r"\d+ passed", output)) == ranks
    assert "skipped" not in output


@pytest.mark.parametrize(
    ("ranks", "placement", "keywords"),
    [
        (2, {"mpi": "openmpi"}, ""),
        pytest.param(4, {}, "not (programs or gloo or compiled)", marks=pytest.mark.matrix),
        pytest.param(
            2,
            {"hosts": "1+1"},
            "not (programs or gloo or compiled or shm or straight)",
            marks=pytest.mark.matrix,
        ),
    ],
    ids=["2-openmpi", "4-mpich", "2-hosts"],
)
def test_suite(ranks, placement, keywords):
    run_suite(ranks, SUITE, "--ignore", ON_GPU, "-k", keywords, **placement)


def test_suite_on_a_real_gpu():
    probe = [sys.executable, "-c", "import torch; torch.zeros(1).cuda()"]
    if not any(map(os.path.exists, ["/dev/kfd", "/dev/nvidiactl"])) or run(probe).returncode:
        pytest.skip("needs hardware: a GPU that torch can use")
    run_suite(2, ON_GPU)


@pytest.mark.matrix
def test_a_rank_that_raises_ends_the_others_backward_pass():
    process = mpirun(2, JOBS / "torch_endings.py", deadline=120)
    assert process.returncode
    assert re.search(r"PeerLostError.*all_reduce.*rank 1 .*a bad batch", process.stdout)


@pytest.mark.matrix
def test_torchs_own_tests_pass_but_for_those_that_the_manual_names():
    command = [sys.executable, JOBS / "torchs_own_tests.py", "sdmacoll"]
    output, page = succeeded(run(command, deadline=900)), (ROOT / "docs" / "pytorch.md").read_text()
    failed = set(re.findall(r"^(test_\w+) failed$", output, re.M))
    assert failed == set(re.findall(r"`(test_\w+)`", page))
    assert f" {len(re.findall(r'^test_.* passed$', output, re.M))} of the " in page
