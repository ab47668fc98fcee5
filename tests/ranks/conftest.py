import json
import os
from pathlib import Path

import pytest
from mpi4py import MPI
from support.paths import OWN_PATHS, PATHS, configured, counter_of

import sdmacoll


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that need more ranks run in the larger jobs, so here they are no skip."""

    def fits(item):
        needs = [marker.kwargs.get("min_size", 1) for marker in item.iter_markers("mpi")]
        return max(needs, default=1) <= MPI.COMM_WORLD.size

    config.hook.pytest_deselected(items=[item for item in items if not fits(item)])
    items[:] = filter(fits, items)


def pytest_terminal_summary(terminalreporter):
    """A launcher can exit with 0 though a rank left early, so each rank reports for itself."""
    if folder := os.environ.get("RANK_REPORTS"):
        counts = {key: len(found) for key, found in terminalreporter.stats.items() if key}
        Path(folder, f"{MPI.COMM_WORLD.rank}.json").write_text(json.dumps(counts))


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


@pytest.fixture(params=OWN_PATHS)
def own_path(request):
    return request.param


@pytest.fixture
def comm(path):
    """Checks afterwards that no call strayed from the path."""
    with configured(path) as transport, sdmacoll.Comm(MPI.COMM_WORLD, transport=transport) as comm:
        yield comm
        comm.Barrier()
        assert [name for name, calls in comm.stats().items() if calls] == [counter_of(path)]
