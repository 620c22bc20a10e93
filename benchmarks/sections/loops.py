"""Training loops that grow and shrink: `empty_cache()` at each step, a batch search, and a full card."""

import gc
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.contenders import EXPANDABLE, OURS, TORCH, TORCH_ON_OURS
from benchmarks.programs import elastic
from benchmarks.results import MISSING, Figures, Measured, Table, least_of
from benchmarks.sections.workloads import FIRST_SEED, RUN_SECONDS, WARM_UP_SEED, release
from benchmarks.workers import Workers

WORKERS = {OURS: TORCH_ON_OURS, TORCH: TORCH, EXPANDABLE: EXPANDABLE}
CONTENDERS = list(WORKERS.values())
EMPTYING, SEARCH, RAGGED = (
    "6 steps with `empty_cache()` after each",
    "Bisecting for the largest batch",
    "14 ragged steps",
)
FAILED = dict.fromkeys(["seconds", "batch", "failures"], MISSING)
OVERFULL = 1.03  # the ragged steps' batch, over the largest that fits at full length


def warm_up(contender: Any) -> None:
    """Imports only what a script for this model would: a failure costs gpualloc a collection, which walks it all."""
    elastic.Trainer(WARM_UP_SEED)
    gc.unfreeze()  # as it is in a script, whichever section came before
    release(contender)


def measure(workers: Workers, options: Namespace) -> Measured:
    def in_turn(count: int, loop: Callable[..., dict[str, float]], *arguments: Any) -> dict[str, float]:
        rounds = []
        for label, name in [*WORKERS.items()] * count:
            if workers.present([name]):
                rounds.append((label, workers.call(name, loop, *arguments, seconds=RUN_SECONDS, missing=FAILED)))
                workers.call(name, release)  # the next has the whole card
        return least_of(rounds)

    workers.call_untimed(workers.present(CONTENDERS), warm_up, seconds=RUN_SECONDS)
    yield EMPTYING, in_turn(1 + options.repeats, elastic.empty_cache_each_step, FIRST_SEED)  # held to a few percent
    yield SEARCH, (search := in_turn(options.repeats, elastic.batch_search, FIRST_SEED))
    if batches := [value for what, value in search.items() if what.endswith("batch") and value > 0]:
        yield RAGGED, in_turn(options.repeats, elastic.ragged_on_a_full_card, FIRST_SEED, int(OVERFULL * max(batches)))


def tables(figures: Figures) -> Iterator[Table]:
    note = (
        f"A Llama of six layers and width 1024 under AdamW and autocast, on up to {elastic.TOKENS} tokens. The ragged "
        f"steps have a batch {OVERFULL - 1:.0%} above the largest found, and skip those that run out of memory."
    )
    table = Table("loops", "Growing and shrinking", "Loop", dict.fromkeys(WORKERS, ".3g"), note)
    lines = {
        f"{EMPTYING}, s": (EMPTYING, "seconds"),
        f"{SEARCH}, s": (SEARCH, "seconds"),
        "The batch that it finds": (SEARCH, "batch"),
        f"{RAGGED} on a full card, s": (RAGGED, "seconds"),
        "The steps that fail": (RAGGED, "failures"),
    }
    for line, (case, what) in lines.items():
        table.add(line, *(figures[case][f"{label}: {what}"] for label in WORKERS))
    emptying, search, batch, ragged, _ = table.rows.values()
    table.target(f"{EMPTYING}: time over {TORCH}'s", emptying[OURS] / emptying[TORCH], "at most", 1.05)
    table.target(f"{SEARCH}: time over {EXPANDABLE}'s", search[OURS] / search[EXPANDABLE], "at most", 1)
    table.target(f"The batch that it finds, against {EXPANDABLE}'s", batch[OURS], "at least", batch[EXPANDABLE])
    table.target(f"{RAGGED}: time over {EXPANDABLE}'s", ragged[OURS] / ragged[EXPANDABLE], "at most", 1)
    yield table
