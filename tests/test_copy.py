import itertools

import pytest
from support.arrays import Guarded, block

from sdmacoll._transport.shm.copy import LocalCopy, kernels, select_kernel


@pytest.fixture(params=kernels())
def kernel(request):
    select_kernel(request.param)
    yield
    select_kernel(kernels()[0])


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize("shifts", [[0], [63], [0, 0], [5, 5], [1, 2], [7, 7, 7], [3, 0, 0, 9, 9]])
def test_every_kernel_alignment_and_kind_of_store(shifts):
    sizes = [0, 1, 63, 130, 2049, (24 << 10) - 1, 24 << 10, (128 << 10) + 1, (256 << 10) + 70]
    for turn, (nbytes, streamed) in enumerate(itertools.product(sizes, range(len(shifts) + 1))):
        source = block(nbytes + 3, 0, turn)[turn % 4 :][:nbytes]
        targets = [Guarded(nbytes, shared=True, shift=shift) for shift in shifts]
        LocalCopy([target.bytes for target in targets], source, streamed).run()
        assert all(target.holds(source) for target in targets), (nbytes, streamed)
