"""The example and the comparison with Gloo, here so that torch is imported once."""

import json
import re
import runpy
import sys
import tempfile

import pytest
from mpi4py import MPI
from support.launch import ROOT

pytestmark = pytest.mark.mpi


@pytest.fixture
def run(monkeypatch, capsys):
    def run(path, arguments):
        monkeypatch.setattr(sys, "argv", [path, *arguments.split()])
        runpy.run_path(str(ROOT / path), run_name="__main__")
        return MPI.COMM_WORLD.bcast(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("parallel", ["ddp", "fsdp2"])
def test_the_example_learns_alike_on_both_backends(run, parallel):
    options = f"--parallel {parallel} --steps 10 --width 32 --depth 1 --backend"
    ours, gloos = (
        run("docs/examples/pytorch/transformer.py", f"{options} {backend}")
        for backend in ("sdmacoll", "gloo")
    )
    losses = [list(map(float, re.findall(r"loss (\S+)", text))) for text in (ours, gloos)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)
    assert losses[0][-1] < losses[0][0]
    assert "step time" in ours
    assert "'mpi': 0}" in ours


def test_the_comparison_checks_and_times_both_backends(run):
    with tempfile.NamedTemporaryFile("r") as report:
        run("scripts/compare_gloo.py", f"--sizes 4096 --samples 1 --json {report.name}")
        results = json.loads(MPI.COMM_WORLD.bcast(report.read()))["results"]
    assert [result["operation"] for result in results] == ["all_reduce", "all_gather_single"]
    assert all(result["numpy"]["ratio"] > 0 and result["bytes"] == 4096 for result in results)
