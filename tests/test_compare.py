"""scripts/compare.py, whose tables go into the docs."""

import json
import re
import sys

import pytest
from support.launch import ROOT, run, succeeded

COMPARE = [sys.executable, ROOT / "scripts" / "compare.py"]


def job(peer, number, theirs, ours=None):
    result = {"operation": "allgather", "bytes": 1 << 20, "mpi_seconds": theirs}
    if ours:
        result |= {kind: {"seconds": ours, "ratio": theirs / ours} for kind in ("numpy", "shared")}
        result["floor_seconds"] = 1 if peer == "mpich" else None
    facts = {"peer": peer, "MPI": peer, "ranks": 2, "touch": False}
    return facts | {"round": number, "results": [result]}


def test_a_cell_is_the_median_ratio_against_the_fastest_peer(tmp_path):
    jobs = [job("mpich", number, *times) for number, times in enumerate([(6, 2), (9, 1), (8, 4)])]
    jobs += [job("intel", number, *times) for number, times in enumerate([(3, 2), (1, 1), (7, 1)])]
    jobs += [job("imb", number, seconds) for number, seconds in enumerate([4, 1, 3])]
    (tmp_path / "saved.json").write_text(json.dumps(jobs))
    page = succeeded(run([*COMPARE, "--redraw", tmp_path / "saved.json", "--out", tmp_path]))
    assert "| Allgather | 2 | ordinary | 1.50 |" in page
    assert "| Allgather | 2 | peer-mappable | 1.50 |" in page
    assert "| Allgather, against C | 2 | peer-mappable | 2.00 |" in page
    assert "| Allgather | no | 2.00 |" in page
    assert "Allgather" in (tmp_path / "speed.svg").read_text()


@pytest.mark.matrix
def test_a_short_comparison_fills_its_cells(tmp_path):
    arguments = ["--peers", "mpich", "openmpi", "gloo", "--sizes", "1M", "--touch", "no"]
    arguments += ["--rounds", "1", "--samples", "1", "--out", tmp_path]
    succeeded(run([*COMPARE, *arguments], deadline=300))
    page = (tmp_path / "speed.md").read_text()
    for call in ("Allgather", "Alltoall", "Allreduce"):
        for row in ("2 | ordinary", "2 | peer-mappable", "4 | peer-mappable", "no"):
            assert re.search(re.escape(f"| {call} | {row} | ") + r"[\d.]+ \|", page)
    assert "| `all_reduce` | peer-mappable |" in page
