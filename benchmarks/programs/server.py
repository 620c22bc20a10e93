"""A server of eight threads, each with a stream of its own, which answer requests of ragged sizes."""

import functools
import math
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

THREADS, LAYERS, WIDTH = 8, 4, 1024
REQUESTS, WARM_UP_REQUESTS = 2000, 10  # in all, and for each thread
MOST_SEQUENCES, MOST_TOKENS = 32, 1024


class Reply(NamedTuple):
    seconds: float  # infinite if memory ran out, so that a failure cannot improve a percentile
    answer: float | None


@functools.cache
def streams() -> list[Any]:
    import torch

    return [torch.cuda.Stream() for _ in range(THREADS)]


class Model:
    """MLP blocks in bfloat16. A request keeps each layer's output until it is answered, as a decoder keeps its keys."""

    def __init__(self, seed: int) -> None:
        import torch

        self.torch = torch
        torch.manual_seed(seed)
        normal = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
        self.tokens = normal(MOST_SEQUENCES * MOST_TOKENS, WIDTH)
        self.layers = [(normal(WIDTH, 4 * WIDTH) / 32, normal(4 * WIDTH, WIDTH) / 64) for _ in range(LAYERS)]
        torch.cuda.synchronize()

    def answer(self, rows: int) -> float:
        outputs = [self.tokens[:rows]]
        for up, down in self.layers:
            outputs.append(outputs[-1] + self.torch.nn.functional.gelu(outputs[-1] @ up) @ down)
        return float(outputs[-1].sum(dtype=self.torch.float32).item())

    def reply(self, rows: int) -> Reply:
        began = time.perf_counter()
        try:
            answer = self.answer(rows)
        except self.torch.OutOfMemoryError:
            return Reply(math.inf, None)
        return Reply(time.perf_counter() - began, answer)


def serve(seed: int) -> tuple[float, list[Reply]]:
    """Each thread takes the next request as soon as it has answered one. Returns the seconds for all of them."""
    model, sizes = Model(seed), random.Random(seed)
    count = REQUESTS + THREADS * WARM_UP_REQUESTS
    rows = [sizes.randint(1, MOST_SEQUENCES) * sizes.randint(16, MOST_TOKENS) for _ in range(count)]
    queue, starts = iter(list(enumerate(rows[:REQUESTS]))), []
    warm = threading.Barrier(THREADS, lambda: starts.append(time.perf_counter()), timeout=20)

    def work(thread: int) -> dict[int, Reply]:
        with model.torch.cuda.stream(streams()[thread]):
            for size in rows[REQUESTS + thread :: THREADS]:  # each thread makes its own cuBLAS handle
                model.reply(size)
            warm.wait()
            return {number: model.reply(size) for number, size in queue}

    streams()  # made once, before the threads ask
    with ThreadPoolExecutor(THREADS) as threads:
        shares = [threads.submit(work, thread) for thread in range(THREADS)]
    seconds = time.perf_counter() - (starts or [math.nan])[0]
    # A thread that fails leaves the others at the barrier: raise its error, not theirs.
    shares.sort(key=lambda share: isinstance(share.exception(), threading.BrokenBarrierError))
    replies = {number: reply for share in shares for number, reply in share.result().items()}
    return seconds, [replies[number] for number in range(REQUESTS)]
