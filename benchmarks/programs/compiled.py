"""Two programs that run as trees of CUDA graphs. Each keeps its model, so that only its warm-up compiles."""

import functools
import gc
from collections.abc import Iterator
from typing import Any

from benchmarks.programs.parts import llama, shapes
from benchmarks.programs.short import train


@functools.cache
def encoder() -> tuple[Any, Any]:
    import torch

    with torch.device("cuda"):
        layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, dropout=0, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return model, torch.compile(model, mode="reduce-overhead", dynamic=True)


def graphed_training() -> Iterator[Any]:
    """Lengths come in buckets, as they must for graphs: each new one is warmed up, recorded and then replayed."""
    import torch

    model, compiled = encoder()
    model.zero_grad()  # a run that was cut short has left gradients in the graphs' memory

    def losses() -> Iterator[Any]:
        for length in shapes.choices(range(128, 1025, 128), k=150):
            torch.compiler.cudagraph_mark_step_begin()
            batch = torch.randn(32, length, 1024, device="cuda")
            with torch.autocast("cuda", torch.bfloat16):
                output = compiled(batch)
            yield output.float().sub(batch.roll(1, 1)).square().mean()

    yield from train(model, losses())


@functools.cache
def decoder() -> Any:
    return llama(2).eval()


def static_generate() -> Iterator[Any]:
    """With a static cache, transformers compiles each step of decoding by itself."""
    import torch

    options = {"do_sample": False, "pad_token_id": 0, "cache_implementation": "static"}
    options |= {"min_new_tokens": 100, "max_new_tokens": 100}
    for request in range(12):
        length = shapes.randint(100, 1000) if request else 1100  # the first sizes the cache for all
        ids = torch.randint(3, 30000, (16, length), device="cuda")
        yield decoder().generate(ids, attention_mask=torch.ones_like(ids), **options)[:, length:].sum()


def forget() -> None:
    """Or the models and their graphs would count towards the next program's memory."""
    if encoder.cache_info().currsize or decoder.cache_info().currsize:
        import torch

        encoder.cache_clear()
        decoder.cache_clear()
        torch.compiler.reset()
        gc.collect()
