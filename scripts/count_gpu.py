"""Prints the table of counts in docs/gpu.md, from simulated GPUs. It takes about three minutes.

scripts/setup full && .venv/bin/python scripts/count_gpu.py
"""

import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support import gpu_counts

PARTS = ["one_node", "engines", "instructions", "across_nodes", "enqueueing"]


def main() -> None:
    print("| On simulated GPUs | Count |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for part in PARTS:
            for name, count in getattr(gpu_counts, part)(Path(folder)).items():
                print(f"| {name} | {count} |", flush=True)


if __name__ == "__main__":
    main()
