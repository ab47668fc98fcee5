"""The documented order of a reduction, over inputs that MPI has brought together."""

import numpy as np

from ..._base.machines import Machines
from ..._transport.shm.reduce import fold_arrays
from ..byte_messages import Bytes


class Folder:
    """`reduction` is a pair of op and type. A partial value is `widening` times an element."""

    def __init__(
        self, reduction: tuple[int, int], widening: int, machines: Machines | None
    ) -> None:
        self._reduction, self._widening, self._machines = reduction, widening, machines

    def fold(self, rows: Bytes, result: Bytes) -> None:
        """`rows` has each rank's input."""
        if not len(result):
            return
        if self._machines is None or len(self._machines) == 1:
            fold_arrays(self._reduction, rows, [result])
            return
        partials = [np.empty(len(result) * self._widening, np.uint8) for _ in self._machines]
        for ranks, partial in zip(self._machines, partials, strict=True):
            fold_arrays(self._reduction, [rows[at] for at in ranks], [partial], to_partials=True)
        while len(partials) > 2:
            # As many pairs as leave a power of two.
            pairs = len(partials) - (1 << (len(partials) - 1).bit_length() - 1)
            for at in range(pairs):
                pair = partials[at], partials.pop(at + 1)
                fold_arrays(self._reduction, pair, pair[:1], from_partials=True, to_partials=True)
        fold_arrays(self._reduction, partials, [result], ranks=len(rows), from_partials=True)
