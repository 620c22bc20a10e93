"""Takes tags into threads. Python copies a context for each task but not for each thread, and has no hook for that."""

import contextvars
import functools
import threading
from collections.abc import Callable
from typing import Any

listing: contextvars.ContextVar[object] = contextvars.ContextVar("gpualloc tags", default=None)
_is_submitting = threading.local()
_once = threading.Lock()


def _call_under(tags: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = listing.set(tags)
    try:
        return function(*args, **kwargs)
    finally:
        listing.reset(token)


def install(current_tags: Callable[[], object]) -> None:
    """Wraps `Thread.start` and `ThreadPoolExecutor.submit`, which do as before outside a tag."""
    if not _once.acquire(blocking=False):
        return
    from concurrent.futures import ThreadPoolExecutor  # slow to import, and most programs have no tag

    plain_start = threading.Thread.start
    plain_submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @functools.wraps(plain_start)
    def start(self: threading.Thread) -> None:
        tags, plain_run = current_tags(), self.run

        def run() -> None:
            vars(self).pop("run", None)  # or the thread would be in a cycle, and keep what it has until a collection
            _call_under(tags, plain_run)

        if tags is not None and self.ident is None and not getattr(_is_submitting, "now", False):
            vars(self)["run"] = run
        plain_start(self)

    @functools.wraps(plain_submit)
    def submit(self: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tags = current_tags()
        if tags is None:
            return plain_submit(self, function, *args, **kwargs)
        _is_submitting.now = True  # the job gets the tags. A worker that starts now gets none: it serves others too
        try:
            job = functools.partial(_call_under, tags, function)
            return _call_under(None, plain_submit, self, job, *args, **kwargs)
        finally:
            _is_submitting.now = False

    threading.Thread.start = start  # type: ignore[method-assign]
    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign, assignment]
