"""Training loops that grow and shrink: `empty_cache()` at each step, a batch search, and a full card."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.contenders import EXPANDABLE, OURS, TORCH, TORCH_WORKERS
from benchmarks.programs import elastic
from benchmarks.results import MISSING, Figures, Measured, Table, least_of
from benchmarks.sections.workloads import RUN_SECONDS, WARM_UP_SECONDS, WARM_UP_SEED, release
from benchmarks.targets import TIME
from benchmarks.workers import Workers

SHOWN = OURS, TORCH, EXPANDABLE
CONTENDERS = list(TORCH_WORKERS.values())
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
    release(contender)


def prepare(workers: Workers, options: Namespace) -> None:
    workers.call_untimed(workers.present(CONTENDERS), warm_up, seconds=WARM_UP_SECONDS)


def measure(workers: Workers, options: Namespace) -> Measured:
    def in_turn(count: int, loop: Callable[..., dict[str, float]], *arguments: Any) -> dict[str, float]:
        rounds = []
        for label, name in [*TORCH_WORKERS.items()] * count:
            if workers.present([name]):
                rounds.append((label, workers.call(name, loop, *arguments, seconds=RUN_SECONDS, missing=FAILED)))
                workers.call(name, release)  # the next has the whole card
        return least_of(rounds)

    yield EMPTYING, in_turn(1 + options.repeats, elastic.empty_cache_each_step, options.seed)  # short, and so noisy
    yield SEARCH, (search := in_turn(options.repeats, elastic.batch_search, options.seed))
    if batches := [value for what, value in search.items() if what.endswith("batch") and value > 0]:
        yield (
            RAGGED,
            in_turn(options.repeats, elastic.ragged_on_a_full_card, options.seed, int(OVERFULL * max(batches))),
        )


def tables(figures: Figures) -> Iterator[Table]:
    note = (
        f"A Llama of six layers and width 1024 under AdamW and autocast, on up to {elastic.TOKENS} tokens. The ragged "
        f"steps have a batch {OVERFULL - 1:.0%} above the largest found, and skip those that run out of memory."
    )
    table = Table("loops", "Growing and shrinking", "Loop", dict.fromkeys(SHOWN, ".3g"), note)
    lines = {
        f"{EMPTYING}, s": (EMPTYING, "seconds"),
        f"{SEARCH}, s": (SEARCH, "seconds"),
        "The batch that it finds": (SEARCH, "batch"),
        f"{RAGGED} on a full card, s": (RAGGED, "seconds"),
        "The steps that fail": (RAGGED, "failures"),
    }
    for line, (case, what) in lines.items():
        table.add(line, *(figures[case][f"{label}: {what}"] for label in SHOWN))
    for loop in (EMPTYING, SEARCH):  # the ragged steps' times cannot be compared, since a step that fails is quick
        seconds = table.rows[f"{loop}, s"]
        table.target(f"{loop}: time over {TORCH}'s", seconds[OURS] / seconds[TORCH], "at most", TIME)
    yield table
