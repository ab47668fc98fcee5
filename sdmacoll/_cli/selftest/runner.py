"""Runs stages on a thread of their own, so that one that hangs still gets a verdict."""

import faulthandler
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mpi4py import MPI

from ..._gpu.errors import NoGpuError

PASS, SKIP, NO_GPU, FAIL, TIMEOUT = "PASS", "SKIP", "NO GPU", "FAIL", "TIMEOUT"

_SEVERITY = (PASS, SKIP, NO_GPU, FAIL, TIMEOUT)
_GRACE_SECONDS = 10.0
_FRAMES = 3


class Skipped(Exception):
    """The stage does not apply here."""


class Failed(Exception):
    """A check found something wrong."""


@dataclass(frozen=True)
class StageResult:
    verdicts: tuple[str, ...]  # by rank
    remarks: tuple[str, ...]
    seconds: float

    @property
    def verdict(self) -> str:
        worst = max(self.verdicts, key=_SEVERITY.index)
        return FAIL if worst == NO_GPU and len(set(self.verdicts)) > 1 else worst


class Runner:
    def __init__(self) -> None:
        self._comm = MPI.COMM_WORLD.Dup()  # a stage may be stuck in a call on any other
        self._work: queue.SimpleQueue[Callable[[], str]] = queue.SimpleQueue()
        self._done: queue.SimpleQueue[tuple[str, str]] = queue.SimpleQueue()
        # One thread serves all stages, since the current GPU belongs to a thread.
        self._thread = threading.Thread(target=self._serve, name="stages", daemon=True)
        self._thread.start()

    def run(self, stage: Callable[[], str], seconds: float) -> StageResult:
        """Collective. After a TIMEOUT, nothing more can run."""
        # For a call that hangs with the GIL, or a rank that never answers. It needs no GIL.
        faulthandler.dump_traceback_later(seconds + _GRACE_SECONDS, exit=True)
        start = time.monotonic()
        self._work.put(stage)
        try:
            ours = self._done.get(timeout=seconds)
        except queue.Empty:
            ours = TIMEOUT, f"after {seconds:g} s it is still in {self._whereabouts()}"
        verdicts, remarks = zip(*self._comm.allgather(ours), strict=True)
        return StageResult(verdicts, remarks, time.monotonic() - start)

    def barrier(self) -> None:
        self._comm.Barrier()

    def _serve(self) -> None:
        while True:
            stage = self._work.get()
            try:
                result = PASS, stage()
            except Skipped as reason:
                result = SKIP, str(reason)
            except NoGpuError as error:
                result = NO_GPU, str(error)
            except Failed as error:
                result = FAIL, str(error)
            except Exception as error:
                result = FAIL, f"{type(error).__name__}: {error}"
            self._done.put(result)

    def _whereabouts(self) -> str:
        frames = traceback.extract_stack(sys._current_frames()[self._thread.ident or 0], _FRAMES)
        places = [f"{frame.name} ({Path(frame.filename).name}:{frame.lineno})" for frame in frames]
        return ", called by ".join(reversed(places))
