"""A server with eight threads and streams, with the card free and under a cap: latency, throughput and memory."""

import math
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.contenders import EXPANDABLE, OURS, TORCH, TORCH_WORKERS
from benchmarks.programs import server
from benchmarks.results import MISSING, Figures, Measured, Table, least_of
from benchmarks.sections.workloads import RUN_SECONDS, release
from benchmarks.targets import CAPPED_LATENCY, SERVER_MEMORY, TIME
from benchmarks.workers import Workers

CONTENDERS = list(TORCH_WORKERS.values())
FREE, CAPPED = "Card free", "Capped"
CAP = 2  # times the peak of live bytes on the default allocator, with the card free
GIB = 1 << 30
FAILED = dict.fromkeys(["seconds", "p99", "reserved", "live", "failures"], MISSING), []


def serve(contender: Any, seed: int, cap: int | None) -> tuple[dict[str, float], list[float | None]]:
    release(contender)
    contender.set_cap(cap)
    try:
        seconds, replies = server.serve(seed)
    finally:
        contender.set_cap(None)
    contender.check()
    latencies, answers = zip(*replies, strict=True)
    figures = {"seconds": seconds, "p99": float(np.percentile(latencies, 99, method="higher"))}
    figures |= {"reserved": contender.peak_reserved(), "live": contender.torch.cuda.max_memory_allocated()}
    return figures | {"failures": answers.count(None)}, list(answers)


def measure(workers: Workers, options: Namespace) -> Measured:
    labels = [label for label, name in TORCH_WORKERS.items() if workers.present([name])]
    answers: dict[str, list[float | None]] = {}

    def in_turn(cap: int | None) -> dict[str, float]:
        rounds = []
        for label in labels * options.repeats:
            name = TORCH_WORKERS[label]
            figures, answers[label] = workers.call(name, serve, options.seed, cap, seconds=RUN_SECONDS, missing=FAILED)
            workers.call(name, release)
            rounds.append((label, figures))
        both = zip(answers.get(OURS, []), answers.get(TORCH, []), strict=False)
        if wrong := sum(None not in pair and pair[0] != pair[1] for pair in both):
            workers.report("server", *[f"{wrong} answers on gpualloc differ from the default's"] * 2)
        return least_of(rounds)

    yield FREE, (free := in_turn(None))
    live = free.get(f"{TORCH}: live", free.get(f"{OURS}: live", MISSING))
    if not math.isnan(live):
        yield CAPPED, in_turn(int(CAP * live)) | {"cap": CAP * live}


def tables(figures: Figures) -> Iterator[Table]:
    free, capped = figures[FREE], figures[CAPPED]
    note = (
        f"{server.THREADS} threads, each on its own stream, answer {server.REQUESTS:,} requests of ragged sizes with "
        f"{server.LAYERS} MLP blocks. The cap, {capped['cap'] / GIB:.1f} GiB, is {CAP} times the live bytes; it is the "
        "pool's `limit`, or PyTorch's `set_per_process_memory_fraction`."
    )
    columns = {"p99, ms": ".1f", "Requests a second": ",.0f", "Reserved, GiB": ".2f", "Reserved / live": ".2f"}
    table = Table("server", "A server with several streams", "Allocator", columns | {"Out of memory": ".0f"}, note)
    for case, row in ((FREE, free), (CAPPED, capped)):
        for label in (OURS, TORCH, EXPANDABLE):
            seconds, p99, reserved, live, failures = (row[f"{label}: {what}"] for what in FAILED[0])
            rate = (server.REQUESTS - failures) / seconds
            table.add(f"{case}: {label}", 1000 * p99, rate, reserved / GIB, reserved / live, failures)
        ratio = row[f"{OURS}: seconds"] / row[f"{TORCH}: seconds"]
        table.target(f"{case}: time over {TORCH}'s", ratio, "at most", TIME)
    ratio = capped[f"{OURS}: p99"] / capped[f"{TORCH}: p99"]
    table.target(f"{CAPPED}: p99 over {TORCH}'s", ratio, "at most", CAPPED_LATENCY)
    table.target(
        f"{FREE}: reserved / live", free[f"{OURS}: reserved"] / free[f"{OURS}: live"], "at most", SERVER_MEMORY
    )
    yield table
