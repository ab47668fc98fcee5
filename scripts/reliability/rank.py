"""A rank of the campaign: `python -m reliability.rank SEED FOLDER TIMEOUT` under mpirun.

It runs the random program until something stops it, and adds what happened to FOLDER/events.
"""

import ctypes
import faulthandler
import json
import logging
import os
import random
import signal
import struct
import subprocess
import sys
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

from mpi4py import MPI

from sdmacoll import Comm

from .plan import Plan
from .program import Caller, Mix, Program

MIX = Mix(long=0.4, delayed=0.1, set_ups=0.04)
MOST_STEPS = 5000
SET_UP_PLACES = 250  # about as many calls of functions as one set-up makes
SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "stop, resume": signal.SIGSTOP}
WORLD = MPI.COMM_WORLD
RANK = WORLD.rank


class Injected(Exception):
    pass


class Timer:
    """Has the kernel send this process a signal, whatever instruction it is at."""

    def __init__(self, number):
        self.library, self.handle = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        event = struct.pack("Pii48x", 0, number, 0)
        if self.library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self.handle)):
            raise OSError("timer_create failed")

    def set(self, nanoseconds):
        self.library.timer_settime(self.handle, 0, struct.pack("4l", 0, 0, 0, nanoseconds), None)


class Bystander(Caller):
    def __init__(self, plan):
        super().__init__()
        self.plan, self.abandoned = plan, []

    @contextmanager
    def holding(self, resource):
        if self.plan.tidy:
            with resource:
                yield
        else:
            self.abandoned.append(resource)
            yield
            self.abandoned.pop().__exit__(None, None, None)


class Victim(Bystander):
    def __init__(self, plan):
        super().__init__(plan)
        self.steps, self.has_struck, self.random = 0, False, random.Random(plan.seed)
        self.places_left = self.random.randrange(SET_UP_PLACES)
        self.timer = Timer(SIGNALS.get(plan.fault, signal.SIGUSR2))
        signal.signal(signal.SIGUSR2, lambda *_: self.strike())
        signal.signal(signal.SIGCONT, lambda *_: setattr(self, "has_struck", True))

    def is_due(self, point):
        return self.plan.point == point and self.steps >= self.plan.step and not self.has_struck

    def strike(self):
        self.has_struck = True
        if self.plan.fault == "raise":
            raise Injected("a fault")
        if self.plan.fault == "cut":
            self.cutter = subprocess.Popen(["cut-link", self.plan.host_of(RANK)])
            if self.plan.point != "mid-call":
                self.cutter.wait()
        else:
            os.kill(os.getpid(), SIGNALS[self.plan.fault])

    def between_calls(self):
        self.steps += 1
        if self.is_due("between calls"):
            note("aim", "between calls")
            self.strike()

    def call(self, function, *arguments):
        """A call that outruns the timer is spared, and the next is tried."""
        if not self.is_due("mid-call"):
            return function(*arguments)
        note("aim", function.__name__)
        self.timer.set(int(10 ** self.random.uniform(4.3, 6.3)))
        try:
            return function(*arguments)
        finally:
            self.timer.set(0)

    def set_up(self, function, *arguments, **options):
        """Strikes on entering one of sdmacoll's Python functions, where a signal handler could."""

        def count_down(frame, event, _):
            if event != "call" or not frame.f_globals["__name__"].startswith("sdmacoll"):
                return
            stack = tuple((caller.f_code, line) for caller, line in traceback.walk_stack(frame))
            self.places_left -= stack not in seen  # so that polling does not count
            seen.add(stack)
            if self.places_left < 0:
                sys.setprofile(None)
                note("aim", f"{function.__name__}, at {frame.f_code.co_name}")
                self.strike()

        seen = set()
        sys.setprofile(count_down if self.is_due("set-up") else None)
        try:
            return function(*arguments, **options)
        finally:
            sys.setprofile(None)


class Logged(logging.Handler):
    """MPI's own waits raise a plain MPI.Exception, and sdmacoll logs the real one."""

    text = None

    def emit(self, record):
        if "a request failed with " in record.getMessage():
            self.text = self.text or record.getMessage().partition(" failed with ")[2]


def note(kind, text=""):
    with open(FOLDER / "events", "a") as events:
        lines = [RANK, kind, text], [RANK, f"time of {kind}", time.monotonic()]
        events.write("".join(json.dumps(line) + "\n" for line in lines))


def run(plan, timeout):
    caller = (Victim if plan.victim == RANK else Bystander)(plan)
    transport = {"staged": "shm", "hosts": "auto"}.get(plan.path, plan.path)
    wait_for("start")
    comm = caller.set_up(Comm, WORLD, timeout=timeout, transport=transport)
    with caller.holding(comm):
        note("path", comm._connected().path)
        program = Program(comm, plan.seed, MIX, caller)
        with program.using_a_window():
            program.run(MOST_STEPS)


def wait_for(name):
    while not (FOLDER / name).exists():
        time.sleep(0.02)


def main(plan, timeout):
    faulthandler.register(signal.SIGUSR1)
    logged = Logged()
    logging.getLogger("sdmacoll").addHandler(logged)
    note("ready", str(os.getpid()))
    try:
        run(plan, timeout)
    except Exception as error:
        is_plain = type(error) is MPI.Exception and logged.text
        note("end", logged.text if is_plain else f"{type(error).__name__}: {error}")
        if plan.tidy and plan.hidden and not isinstance(error, Injected):  # or our exit tells peers
            wait_for("over")
        if plan.fault in ("stop", "cut") or not plan.hidden:
            WORLD.Abort(1)  # as `python -m mpi4py` does
        raise
    note("end", "finished")


if __name__ == "__main__":
    FOLDER = Path(sys.argv[2])
    main(Plan.of(int(sys.argv[1])), float(sys.argv[3]) or None)
