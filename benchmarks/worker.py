"""A worker process: sets one contender up, then runs each function that it is sent on that contender."""

import contextlib
import faulthandler
import json
import signal
import sys
import traceback
from multiprocessing.connection import Connection

from benchmarks.contenders import CONTENDERS, Setup


def serve(connection: Connection, name: str, setup: Setup) -> None:
    """Each reply is a result and a traceback, one of them None. The first reply says that the set-up is over."""
    contender = CONTENDERS[name].create(setup)
    connection.send((True, None))
    reply: tuple[object, str | None]
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = connection.recv()
            try:
                reply = function(contender, *arguments), None
            except Exception:
                reply = None, traceback.format_exc()
                contender.synchronize()  # if that fails too, this process ends and a new one takes its place
            connection.send(reply)


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # shows where a worker that timed out was stuck
    serve(Connection(int(sys.argv[1])), sys.argv[2], Setup(*json.loads(sys.argv[3])))
