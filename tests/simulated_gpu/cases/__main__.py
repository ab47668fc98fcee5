"""Runs the named cases, such as `streams.pageable_copies_block`, or all of a module's `CASES`."""

import importlib
import resource
import sys

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # some cases must crash

for argument in sys.argv[1:]:
    name, _, case = argument.partition(".")
    module = importlib.import_module(f"{__package__}.{name}")
    for function in [getattr(module, case)] if case else module.CASES:
        function()
print("finished")
