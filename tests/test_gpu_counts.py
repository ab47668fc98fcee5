"""What calls ask of a simulated GPU is what docs/gpu.md says."""

import pytest
from support import gpu_counts
from support.launch import ROOT

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("gibibytes")]


@pytest.mark.parametrize(
    "part",
    [
        "engines",
        *(pytest.param(part, marks=pytest.mark.matrix) for part in ("one_node", "across_nodes")),
    ],
)
def test_the_manuals_counts_hold(tmp_path, part):
    lines = (ROOT / "docs" / "gpu.md").read_text().splitlines()
    rows = {f"| {name} | {count} |" for name, count in getattr(gpu_counts, part)(tmp_path).items()}
    assert rows
    assert rows - set(lines) == set()
