"""Costs that must not grow with what a program has made before. Always simulated, so they are the pool's own."""

import ctypes
import gc
import mmap
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gpualloc
from benchmarks.contenders import SIMULATED
from benchmarks.results import MISSING, Figures, Measured, Table, median
from benchmarks.sections.leaks import resident_kibibytes
from benchmarks.workers import Workers

CONTENDERS = [SIMULATED]
MIB = 1 << 20
MOST_COST = 3  # among many, an operation may cost so many times what it does among few
ROUNDS, CALLS = 5, 20


def new_pool() -> tuple[Any, gpualloc.Pool]:
    device = gpualloc.SimulatedDevice("2TiB")
    return device, gpualloc.Pool(device)


def seconds_of(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def seconds_a_call(action: Callable[[], object]) -> float:
    return min(seconds_of(lambda: [action() for _ in range(CALLS)]) for _ in range(ROUNDS)) / CALLS


def seconds_a_miss(device: Any, pool: gpualloc.Pool) -> float:
    """Two streams take turns with one block, under a limit that has no room for a second. No page is mapped."""
    streams = [device.stream(), device.stream()]
    pool.allocate(256 * MIB, streams[1]).free()
    pool.limit = pool.stats().reserved_bytes

    def take_turns() -> None:
        for stream in streams:
            pool.allocate(256 * MIB, stream).free()

    before = device._counts()["calls"]
    seconds = seconds_a_call(take_turns) / len(streams)
    if device._counts()["calls"] - before < ROUNDS * CALLS * len(streams):
        raise RuntimeError("the requests were hits")
    return seconds


def captured(device: Any, pool: gpualloc.Pool, count: int) -> list[Any]:
    stream, graphs = device.stream(), []
    for _ in range(count):
        with stream.capture() as graph:
            pool.allocate(256, stream).free()
        graphs.append(graph)
    return graphs


def miss_among_graphs(_: Any, count: int) -> float:
    device, pool = new_pool()
    graphs = captured(device, pool, count)
    seconds = seconds_a_miss(device, pool)
    del graphs
    return seconds


def trim_after_graphs(_: Any, count: int) -> float:
    device, pool = new_pool()
    for graph in captured(device, pool, count):
        graph.destroy()
    device.synchronize()
    seconds = seconds_of(pool.trim)
    if pool.stats().reserved_bytes:
        raise RuntimeError(f"the trim left {pool.stats()}")
    return seconds / count


def unregister_among_registrations(_: Any, count: int) -> float:
    device = gpualloc.SimulatedDevice()
    memory = memoryview(mmap.mmap(-1, 2 * count * mmap.PAGESIZE))
    pages = [memory[start : start + mmap.PAGESIZE] for start in range(0, len(memory), 2 * mmap.PAGESIZE)]
    for page in pages:
        gpualloc.host_register(page, device)

    def seconds_to_unregister(page: memoryview) -> float:
        seconds = seconds_of(lambda: gpualloc.host_unregister(page))
        gpualloc.host_register(page, device)
        return seconds

    rounds = []
    for turn in range(ROUNDS):
        # Registering again makes a page the newest, which a search from that end would find at once: take others.
        asked = pages[turn :: -(-count // CALLS)]
        rounds.append(median(map(seconds_to_unregister, asked)))
    for page in reversed(pages):
        gpualloc.host_unregister(page)
    return min(rounds)


def nursery_hit_among_sizes(_: Any, count: int) -> float:
    device, nursery = gpualloc.SimulatedDevice("1TiB"), gpualloc.Nursery("100%")
    sizes = range(512, 512 * count + 1, 512)
    for size in sizes:
        nursery.allocate(size, device=device).free()
    asked, before = sizes[:: -(-count // 100)], device._counts()["allocate"]

    def hits() -> None:
        for size in asked:
            nursery.allocate(size, device=device).free()

    seconds = seconds_a_call(hits) / len(asked)
    if before != count or device._counts()["allocate"] != before:
        raise RuntimeError("the nursery did not keep one allocation of each size")
    return seconds


def growth_among_holes(_: Any, count: int) -> float:
    device, pool = new_pool()
    blocks = [pool.allocate(1024 * MIB) for _ in range(2 * count)]  # each covers a whole page
    del blocks[::2]
    device.synchronize()
    if pool.trim() < count * 512 * MIB:
        raise RuntimeError("the trim made too few holes")
    return seconds_a_call(lambda: blocks.append(pool.allocate(1536 * MIB)))


def miss_after_closed_streams(_: Any, count: int) -> float:
    device, pool = new_pool()
    weights = pool.allocate(256)
    for _ in range(count):
        with device.stream() as stream:
            weights.copy_to(bytearray(256), stream)
    return seconds_a_miss(device, pool)


def use_busy_streams(count: int) -> tuple[Any, ...]:
    """Each stream allocates and frees once. Returns the driver calls and the KiB of host memory for each."""
    device, pool = new_pool()
    streams = [device.stream() for _ in range(count)]
    for stream in streams:
        stream._delay()
    ctypes.CDLL(None).malloc_trim(0)  # or the pool would grow unseen, into what earlier cases have freed
    calls, kibibytes = device._counts()["calls"], resident_kibibytes()
    for stream in streams:
        pool.allocate(4 * MIB, stream).free()
    return (device._counts()["calls"] - calls) / count, (resident_kibibytes() - kibibytes) / count


def calls_among_busy_streams(_: Any, count: int) -> float:
    return float(use_busy_streams(count)[0])


def memory_among_busy_streams(_: Any, count: int) -> float:
    return max(1.0, use_busy_streams(count)[1])  # less than that is noise


def eviction_by_callback(_: Any, count: int) -> float:
    """A request for the whole limit, which a cache fills, and gives up one block at a time."""
    _, pool = new_pool()
    gc.freeze()  # a collection should cost what the cache adds to it, and not what Python has imported
    try:
        cache = [pool.allocate(2 * MIB) for _ in range(count)]
        pool.limit = pool.stats().reserved_bytes
        pool.on_out_of_memory = lambda *_: bool(cache and cache.pop())
        return seconds_of(lambda: pool.allocate(2 * MIB * count)) / count
    finally:
        gc.unfreeze()


class Case(NamedTuple):
    cost: Callable[[Any, int], float]
    few: int
    growth: int = 100
    scale: float = 1e6  # from seconds


CASES = {
    "A miss, among live graphs, us": Case(miss_among_graphs, 100),
    "A trim, for each destroyed graph, us": Case(trim_after_graphs, 100),
    "`host_unregister`, among registrations, us": Case(unregister_among_registrations, 100),
    "A Nursery hit, among sizes, us": Case(nursery_hit_among_sizes, 500),
    "Growth, among holes, us": Case(growth_among_holes, 40, growth=20),
    "A miss, after closed streams that used one buffer, us": Case(miss_after_closed_streams, 200),
    "Eviction by callback, for each block, us": Case(eviction_by_callback, 400, growth=10),
    "A busy stream, driver calls": Case(calls_among_busy_streams, 200, growth=10, scale=1),
    "A busy stream, KiB of host memory": Case(memory_among_busy_streams, 200, growth=10, scale=1),
}


def measure(workers: Workers, options: Namespace) -> Measured:
    for name, case in CASES.items():
        counts = {"Few": case.few // (20 if options.quick else 1)}
        counts["Many"] = case.growth * counts["Few"]
        costs = {
            f"{which}: cost": case.scale * workers.call(SIMULATED, case.cost, count, seconds=120, missing=MISSING)
            for which, count in counts.items()
        }
        yield name, counts | costs


def tables(figures: Figures) -> Iterator[Table]:
    columns = {"Few": ",.0f", "Few: cost": ",.2f", "Many": ",.0f", "Many: cost": ",.2f"}
    note = (
        f"From Python; the best of {ROUNDS} rounds, so the processor's caches are warm. A trim and an eviction are "
        "timed only once. "
        "With cold caches, an operation among many takes several times as long."
    )
    table = Table("history", "Costs that could grow with history", "Operation", columns, note, simulated=True)
    for case, row in figures.items():
        table.add(case, *(row[heading] for heading in columns))
        table.target(f"{case}: among many over among few", row["Many: cost"] / row["Few: cost"], "at most", MOST_COST)
    yield table
