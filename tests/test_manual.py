"""The manual's Python blocks run, and its links hold. tests/pytorch has those that need torch."""

import inspect
import marshal
import re
import sys

import numpy as np
import pytest
import simulated_gpu
from support.endpoints import LOOPBACK, asynchronous, connected
from support.launch import JOBS, ROOT, mpirun, run, succeeded
from support.manual import blocks

from sdmacoll._base import settings


def test_the_settings_page_has_every_setting_and_its_default():
    page = (ROOT / "docs" / "settings.md").read_text()
    listed = dict(re.findall(r"^\| `(SDMACOLL_\w+)` \| `(.*?)` \|", page, re.M))
    assert listed == {setting.name: setting.default for setting in settings.ALL}


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in anchors, (page.name, name, anchor)


def test_blocks_on_host_arrays():
    assert succeeded(mpirun(2, "-m", "mpi4py", JOBS / "manual.py", "cpu")).count("ran") == 2


def test_blocks_on_the_simulated_gpu(gpu_job):
    env = simulated_gpu.environment() | gpu_job
    job = mpirun(2, "-m", "mpi4py", JOBS / "manual.py", "gpu", env=env, deadline=120)
    assert succeeded(job).count("ran") == 2


@pytest.mark.parametrize("code", blocks("endpoints"), ids=lambda code: code.co_names[0])
def test_blocks_on_endpoints(code):
    if code.co_flags & inspect.CO_COROUTINE:
        asynchronous(between_two_endpoints)(code)
    else:  # a whole program
        program = f"import marshal; exec(marshal.loads({marshal.dumps(code)}))"
        assert "b'hello'" in succeeded(run([sys.executable, "-c", program], env=LOOPBACK))


async def between_two_endpoints(code):
    array, values = np.zeros(8, "int64"), np.arange(1, 5)
    async with connected(remote_memory=True) as (to_owner, to_peer):
        names = {"to_owner": to_owner, "to_peer": to_peer, "array": array, "values": values}
        await eval(code, names)
    assert array.tolist() == [1, 0, 0, 0, 1, 2, 3, 4]
