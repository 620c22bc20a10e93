"""Training loops that make an allocator grow and shrink. Each returns its seconds, and what it found."""

import re
import time
from typing import Any

from benchmarks.programs.parts import llama, shapes

TOKENS = 512
ROOMY_BATCH = 96
TOO_LARGE_A_GIB = 4.5  # rows of a batch, for each GiB of the card


class Trainer:
    """A Llama of six layers and width 1024, under AdamW and autocast. Its first step, untimed, loads the kernels."""

    def __init__(self, seed: int) -> None:
        import torch

        self.torch = torch
        torch.manual_seed(seed)
        shapes.seed(seed)
        self.model = llama(6, 1024, 2816, "float32").train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5)
        self.step(8, TOKENS)
        torch.cuda.empty_cache()
        self.began = self.now()

    def now(self) -> float:
        self.torch.cuda.synchronize()
        return time.perf_counter()

    def step(self, rows: int, tokens: int) -> bool:
        """False if it ran out of memory."""
        try:
            self._learn(rows, tokens)
        except RuntimeError as error:  # on a full card, the driver or cuBLAS may be the first to run out
            if isinstance(error, self.torch.OutOfMemoryError) or re.search("out of memory|ALLOC_FAILED", str(error)):
                return False
            raise
        finally:
            self.optimizer.zero_grad()
        return True

    def _learn(self, rows: int, tokens: int) -> None:
        ids = self.torch.randint(0, 30000, (rows, tokens), device="cuda")
        with self.torch.autocast("cuda", self.torch.bfloat16):
            loss = self.model(input_ids=ids, labels=ids).loss
        loss.backward()
        self.optimizer.step()


def empty_cache_each_step(_: Any, seed: int) -> dict[str, float]:
    trainer, failures = Trainer(seed), 0
    for _ in range(6):
        failures += not trainer.step(ROOMY_BATCH, shapes.randint(TOKENS * 3 // 4, TOKENS))
        trainer.torch.cuda.empty_cache()
    if failures:
        raise RuntimeError(f"a batch of {ROOMY_BATCH} does not fit this card")
    return {"seconds": trainer.now() - trainer.began}


def batch_search(_: Any, seed: int) -> dict[str, float]:
    trainer = Trainer(seed)
    fits, too_large = 0, int(TOO_LARGE_A_GIB * trainer.torch.cuda.mem_get_info()[1] / 2**30)
    ceiling = too_large
    while fits + 1 < too_large:
        rows = (fits + too_large) // 2
        fits, too_large = (rows, too_large) if trainer.step(rows, TOKENS) else (fits, rows)
        trainer.torch.cuda.empty_cache()
    if too_large == ceiling:
        raise RuntimeError(f"every batch up to {ceiling} fitted, so the search measured no failure")
    return {"seconds": trainer.now() - trainer.began, "batch": fits}


def ragged_on_a_full_card(_: Any, seed: int, rows: int) -> dict[str, float]:
    trainer = Trainer(seed)
    failures = sum(not trainer.step(rows, shapes.randint(TOKENS * 7 // 8, TOKENS)) for _ in range(14))
    return {"seconds": trainer.now() - trainer.began, "failures": failures}
