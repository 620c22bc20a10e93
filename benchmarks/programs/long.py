"""Five programs that run for long enough that their sizes never repeat and their layouts drift."""

import heapq
from collections.abc import Iterator
from typing import Any

from benchmarks.programs.parts import llama, shapes, side_streams
from benchmarks.programs.short import cupy_analytics, serve_streams

MIB = 1 << 20
SURVIVORS_STEPS = 30_000


def serve_long() -> Iterator[Any]:
    yield from serve_streams(requests=1000)


def cupy_long() -> Iterator[Any]:
    yield from cupy_analytics(queries=3000)


def chat_long() -> Iterator[Any]:
    """Conversations that come and go, each with a cache that grows by copying."""
    import torch
    import transformers

    model = llama(2).eval()
    chats: list[Any] = []
    with torch.no_grad():
        for _ in range(2500):
            if len(chats) < 48 and (not chats or shapes.random() < 0.2):
                chats.append(chat := transformers.DynamicCache())
                tokens = int(shapes.lognormvariate(6.3, 0.9)) % 4000 + 1
            else:
                chat, tokens = shapes.choice(chats), shapes.choice([1, 1, 1, shapes.randint(8, 300)])
            ids = torch.randint(3, 30000, (2, tokens), device="cuda")
            yield model(ids, past_key_values=chat, use_cache=True, logits_to_keep=1).logits.float().abs().sum()
            if chat.get_seq_length() > 6000 or shapes.random() < 0.1:
                chats.remove(chat)


def features_long() -> Iterator[Any]:
    """Images of every size, with a window of small results kept among the large temporaries."""
    import torch
    import torchvision

    model = torch.nn.Sequential(*list(torchvision.models.resnet18().children())[:-3]).cuda().half().eval()
    kept = []
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):
        for _ in range(2500):
            shape = shapes.randint(1, 4), 3, shapes.randint(400, 2000), shapes.randint(400, 2000)
            kept.append(model(torch.rand(shape, device="cuda", dtype=torch.half)).mean(0))
            result = kept.pop(shapes.randrange(len(kept))) if len(kept) > 400 else kept[-1]
            yield result.sum(dtype=torch.float32)


def survivors_long() -> Iterator[Any]:
    """Thousands of small results that outlive large temporaries, on two streams. Every word is read at its end."""
    import torch

    streams = side_streams()[:2]
    totals = [torch.zeros((), dtype=torch.int64, device="cuda") for _ in streams]
    torch.cuda.synchronize()
    live: list[tuple[float, int, int, Any]] = []  # a heap, by the step at which each ends
    for step in range(1, SURVIVORS_STEPS + 1):
        survives, home = shapes.random() < 0.25, shapes.randrange(2)
        nbytes = shapes.randint(MIB, 2 * MIB) if survives else shapes.randint(4 * MIB, 256 * MIB)
        ends = step + shapes.expovariate(1 / 16_000 if survives else 1 / 10)
        with torch.cuda.stream(streams[home]):
            heapq.heappush(live, (ends, step, home, torch.full((nbytes // 4,), step, dtype=torch.int32, device="cuda")))
        while live and (live[0][0] <= step or step == SURVIVORS_STEPS):
            _, _, home, tensor = heapq.heappop(live)
            reader = home if shapes.random() < 0.98 else 1 - home
            if reader != home:
                streams[reader].wait_stream(streams[home])
                tensor.record_stream(streams[reader])
            with torch.cuda.stream(streams[reader]):
                least, greatest = torch.aminmax(tensor)
                totals[reader] += least + greatest
            del tensor
        if step % 100 == 0:
            for stream, total in zip(streams, totals, strict=True):
                with torch.cuda.stream(stream):
                    yield total
    torch.cuda.synchronize()  # the totals belong to the default stream, and are about to be freed
