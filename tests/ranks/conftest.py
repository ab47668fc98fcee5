import json
import os
from pathlib import Path

import pytest
import simulated_gpu
from mpi4py import MPI
from support.arrays import ON_GPU
from support.paths import PATHS, configured, counter_of

import sdmacoll


def pytest_configure(config):
    for line in [
        "host_memory: is about host memory or has no array, so GPU jobs leave it out",
        "any_route: does not depend on how bytes move, so the staged path leaves it out",
        "gpu: needs arrays that stay on the GPU",
    ]:
        config.addinivalue_line("markers", line)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that need more ranks, or other memory, run in other jobs, so here they are no skip."""

    def fits(item):
        parameters = getattr(item, "callspec", None)
        if item.get_closest_marker("any_route") and parameters and "staged" in parameters.id:
            return False
        if any(marker.args[1] == [] for marker in item.iter_markers("parametrize")):
            return False  # it is only for paths that this job does not have
        needs = [marker.kwargs.get("min_size", 1) for marker in item.iter_markers("mpi")]
        return max(needs, default=1) <= MPI.COMM_WORLD.size and not any(
            item.get_closest_marker(name) for name in unfit if unfit[name]
        )

    unfit = {"host_memory": ON_GPU, "gpu": "gpu" not in PATHS}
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


@pytest.fixture
def comm(path):
    """Checks afterwards that no call strayed from the path."""
    with configured(path) as transport, sdmacoll.Comm(MPI.COMM_WORLD, transport=transport) as comm:
        yield comm
        comm.Barrier()
        used = {name for name, calls in comm.stats().items() if calls}
        on_host = counter_of("shm" if path == "gpu" else path)
        assert used in ({on_host}, {on_host, counter_of(path)})


@pytest.fixture(autouse=True)
def no_write_to_a_peers_cached_memory():
    """Its owner could go on reading stale lines."""
    yield
    if simulated_gpu.is_active():
        assert simulated_gpu.counters()["peer_bytes_into_cached"] == 0
