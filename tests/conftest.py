"""`tests/ranks` runs under mpirun with --with-mpi. The rest is serial, and starts jobs."""

import pytest

pytest.register_assert_rewrite("support")

HARDWARE = "needs hardware"  # how the reason for an allowed skip begins


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run `full` tests too, and fail on skips")


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "ranks" and not config.getoption("--with-mpi"):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        full = [item for item in items if item.get_closest_marker("full")]
        config.hook.pytest_deselected(items=full)
        items[:] = [item for item in items if item not in full]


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
