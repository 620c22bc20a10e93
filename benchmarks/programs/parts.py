"""What the programs share."""

import functools
import random
from typing import Any

shapes = random.Random()  # seeded anew for each run, alike for every allocator


@functools.cache
def side_streams() -> list[Any]:
    """The same in every run, or an allocator that caches by stream would start each run cold."""
    import torch

    return [torch.cuda.Stream() for _ in range(4)]


def llama(layers: int, width: int = 2048, inner: int = 5504, dtype: str = "bfloat16") -> Any:
    import torch
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=16,
        intermediate_size=inner,
        vocab_size=32000,
        max_position_embeddings=8192,
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
