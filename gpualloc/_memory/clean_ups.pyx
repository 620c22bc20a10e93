"""Steps that give something back to the driver, where nobody is left to be told of a failure and to try again."""

import os

from gpualloc._base.errors import DriverError

cdef list unfinished = []
os.register_at_fork(after_in_child=unfinished.clear)


def finish(step):
    """Calls `step`, which goes on from where a DriverError stopped it. After two failures it waits for `resume`."""
    for _ in range(2):
        try:
            return step()
        except DriverError:
            pass
    unfinished.append(step)


def resume():
    """The steps may wait for the device, so this is only for callers that may too."""
    steps = []
    try:
        while True:
            steps.append(unfinished.pop())      # atomic, so no step runs on two threads
    except IndexError:
        pass
    for step in steps:
        finish(step)
