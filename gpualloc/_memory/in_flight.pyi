from collections.abc import Callable

from gpualloc._bridge.queue import Queue

def release_finished(queue: Queue | None = None, *, everywhere: bool = False) -> None: ...
def run(
    queue: Queue,
    work: Callable[..., None],
    calls: list[tuple[int, ...]],
    kept: list[object],
    followers: list[tuple[Queue, object]],
) -> None: ...
def run_and_wait(queue: Queue, work: Callable[..., None], calls: list[tuple[int, ...]], kept: list[object]) -> None: ...
