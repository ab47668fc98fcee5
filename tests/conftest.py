"""`tests/ranks` runs under mpirun with --with-mpi. The rest is serial, and starts jobs."""

import pytest

pytest.register_assert_rewrite("support")

HARDWARE = "needs hardware"  # how the reason for an allowed skip begins
SHARES = 30  # of the `matrix` tests, so that each has about one long job
# So that no worker is left alone with a long test at the end.
LONGEST_FIRST = ["test_sanitize", "test_ranks", "test_torch_jobs", "test_network"]


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run `full` tests too, and fail on skips")
    parser.addoption("--matrix", action="store_true", help="--all, and `matrix` tests too")
    parser.addoption("--rotate", metavar="COMMIT", help="add that commit's share of `matrix` tests")
    parser.addoption("--fuzz", type=int, default=1, help="make the fuzzers run N times as long")


def pytest_configure(config):
    config.option.all |= config.option.matrix


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "ranks" and not config.getoption("--with-mpi"):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    share = []
    if config.option.rotate:
        turn = int(config.option.rotate, 16) % SHARES
        share = [item for item in items if item.get_closest_marker("matrix")][turn::SHARES]
    for marker, option in [("full", "--all"), ("matrix", "--matrix")]:
        if not config.getoption(option):
            unwanted = [it for it in items if it.get_closest_marker(marker) and it not in share]
            config.hook.pytest_deselected(items=unwanted)
            items[:] = [item for item in items if item not in unwanted]
    places = {name: place for place, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(scope="session")
def gpu_job(tmp_path_factory):
    """The variables of a job with GPU arrays. Small staging makes calls take several rounds."""
    cache = str(tmp_path_factory.mktemp("kernels"))
    return {"SUITE_DEVICE": "gpu", "SDMACOLL_GPU_STAGING": "64K", "SDMACOLL_CACHE": cache}


def refuse_skip(config, report):
    if report.skipped and config.getoption("--all") and HARDWARE not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"--all allows no skip but for missing hardware: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return refuse_skip(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return refuse_skip(collector.config, (yield))
