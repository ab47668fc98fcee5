"""scripts/sanitize, and the job that shows ThreadSanitizer both sides of each hand-over."""

import sys

import pytest
from support.launch import JOBS, ROOT, run, succeeded


def test_ranks_as_threads_take_every_route():
    output = succeeded(run([sys.executable, JOBS / "ranks_as_threads.py", 50], deadline=200))
    assert output.splitlines() == ["shm eager pull push split staged", "sdma push staged"]


@pytest.mark.matrix
@pytest.mark.parametrize("kind", ["address", "thread"])
def test_a_sanitized_build_runs_clean(kind):
    job = [sys.executable, JOBS / "ranks_as_threads.py"]
    assert "sdma" in succeeded(run([ROOT / "scripts" / "sanitize", kind, *job], deadline=580))
