"""A library's own cap. It counts that library's memory and refuses nobody else's, so the pool knows nothing of it."""

import gc
import threading
from collections.abc import Callable

from gpualloc._base.sizes import format_size
from gpualloc._base.types import StreamLike
from gpualloc._bridge.queue import Queue
from gpualloc._core import Pool

_thread = threading.local()


def make_room(pool: Pool, stream: StreamLike | None, nbytes: int, excess: Callable[[], int]) -> bool:
    """A pool's own remedies: the collector, then the callback, while they help. True once there is no `excess()`."""
    if getattr(_thread, "is_making_room", False) or Queue.on(pool.device, stream).is_tied_to_capture():
        return False
    _thread.is_making_room = True
    try:
        while (before := excess()) > 0:
            gc.collect()
            if excess() >= before:
                callback = pool.on_out_of_memory
                if callback is None or not callback(pool, nbytes) or excess() >= before:
                    return False
        return True
    finally:
        _thread.is_making_room = False


def describe_refusal(library: str, setting: str, nbytes: int, held: int, cap: int) -> str:
    return (
        f"gpualloc is out of memory for {library}: asked for {format_size(nbytes)} ({nbytes} bytes) with "
        f"{format_size(held)} held and a limit of {format_size(cap)}. That limit is from {setting}, and counts only "
        f"{library}'s memory."
    )
