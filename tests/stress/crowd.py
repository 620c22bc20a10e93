"""One thread that keeps a crowd of blocks live on busy streams, so that the pool holds thousands of free ranges.

Small blocks and MiB-sized survivors live long among large temporaries. Their numbers rise and fall like a tide: an ebb
leaves holes between the survivors, and the pool must then move pages to make room for the temporaries.
"""

import collections
import gc
import itertools
import math
import random
from typing import NamedTuple

from support import GIB, KIB, MIB

from gpualloc import OutOfMemoryError, Pool, SimulatedDevice
from stress.blocks import Graph
from stress.lanes import LEGACY, BorrowedLane, HeldLane, Lane
from stress.steps import weighted
from stress.verdicts import StressError, require, require_all_returned, require_right_bytes, require_sound
from stress.work import CudaWork, SparseWork

STEPS_IN_A_ROUND = 64
SURVIVORS = 8000
MOST_GRAPHS = 24
LIMIT = 25 * GIB // 2  # refuses a few requests


class Shape(NamedTuple):
    blocks: int  # live at high tide
    streams: int
    is_limited: bool
    backing: str = "paged"

    @classmethod
    def of(cls, seed):
        """Consecutive seeds go through every combination."""
        blocks, streams = (16_000, 100_000, 30_000)[seed % 3], (2, 64, 1, 8, 3)[seed % 5]
        return cls(blocks, streams, seed % 2 == 1, "slab" if seed % 11 == 10 else "paged")


class Group:
    """Blocks of like size and lifetime. Each is (buffer, byte, lane), and a random one makes room for a newcomer."""

    def __init__(self, smallest, largest, most):
        self.smallest, self.ratio = smallest, largest / smallest
        self.most = self.room = most
        self.blocks = []


class Crowd:
    def __init__(self, device, shape, seed, shrinks_cutoffs):
        self.device, self.shape = device, shape
        self.work = SparseWork(device) if isinstance(device, SimulatedDevice) else CudaWork(device)
        self.pool = Pool(device, backing=shape.backing, limit=LIMIT if shape.is_limited else None)
        if shrinks_cutoffs:
            self.pool._shrink_cutoffs()
        self.limit = self.pool.limit or math.inf
        self.random = random.Random(seed).random
        self.counts = collections.Counter()
        self.operations = 0
        self.lanes = [self.new_lane(number) for number in range(shape.streams)]
        self.graphs = []
        self.residents = Group(64, 32 * KIB, shape.blocks - SURVIVORS)
        self.survivors = Group(MIB, 1.5 * MIB, SURVIVORS)
        self.small = Group(1, MIB, 64)
        self.large = Group(4 * MIB, 256 * MIB, 24)
        self.groups = {self.residents: 20, self.survivors: 8, self.small: 10, self.large: 2}
        self.group_choices = weighted(self.groups)

    def new_lane(self, number):
        if number == 2:
            return Lane(LEGACY, LEGACY)
        return (BorrowedLane if number % 4 == 3 else HeldLane)(self, blocking=False)

    def pick(self, choices):
        return choices[int(self.random() * len(choices))]

    def count(self, name):
        self.counts[name] += 1
        self.operations += 1

    # Blocks

    def obtain(self, group, lane):
        """A stamped block, or None if the pool is full."""
        self.operations += 1
        try:
            buffer = self.pool.allocate(int(group.smallest * group.ratio ** self.random()), lane.name)
        except OutOfMemoryError:
            require(self.shape.is_limited, f"a request was refused without a limit: {self.pool}")
            self.counts["refusals"] += 1
            return None
        byte = 1 + int(self.random() * 255)
        self.work.fill(lane.handle, buffer, byte)
        return buffer, byte, lane

    def finish(self, block):
        buffer, byte, lane = block
        self.work.verify(lane.handle, buffer, byte)
        self.operations += 1
        buffer.free()

    def take(self, blocks):
        index = int(self.random() * len(blocks))
        blocks[index], blocks[-1] = blocks[-1], blocks[index]
        return blocks.pop()

    def use_on_another_stream(self, block):
        (buffer, byte, lane), other = block, self.pick(self.lanes)
        self.count("recorded uses")
        buffer.record_stream(other.name)
        self.work.wait(other.handle, lane.handle)
        self.work.verify(other.handle, buffer, byte)

    def step(self):
        group = self.pick(self.group_choices)
        blocks = group.blocks
        if len(blocks) <= group.room:
            if block := self.obtain(group, self.pick(self.lanes)):
                blocks.append(block)
            else:
                self.make_room()
        if len(blocks) > group.room:
            block = self.take(blocks)
            while self.random() < 0.04:
                self.use_on_another_stream(block)
            self.finish(block)

    def make_room(self):
        for group in (self.large, self.survivors):
            for _ in range(min(len(group.blocks), 8)):
                self.finish(self.take(group.blocks))

    # Events, of which one follows each round of steps

    def slow_down(self):
        self.work.delay(self.pick(self.lanes).handle, ms=1)

    def synchronize(self):
        self.work.synchronize(self.pick(self.lanes).handle)

    def replace_stream(self):
        """The old stream lives on for as long as its blocks do."""
        number = int(self.random() * len(self.lanes))
        if type(self.lanes[number]) is HeldLane and self.random() < 0.2:
            self.counts["streams"] += 1
            self.lanes[number].retire()
            self.lanes[number] = self.new_lane(number)

    def burst(self):
        """Temporaries go all at once, which leaves neighbouring ranges with work pending on different streams."""
        self.shrink(self.large, self.random())

    def trim(self):
        if self.random() < 0.2:
            self.count("trims")
            self.pool.trim(int(self.pool.stats().reserved_bytes * (1 - self.random() ** 4)))

    def capture(self):
        lane = self.pick(self.lanes)
        if type(lane) is not HeldLane:
            return
        if len(self.graphs) == MOST_GRAPHS:
            self.destroy_graph()
        inside = []
        with self.work.capture(lane.handle) as executable:
            for _ in range(8):
                if block := self.obtain(self.pick(self.group_choices), lane):
                    inside.append(block)
                if inside and self.random() < 0.7:
                    self.finish(self.take(inside))
            for buffer, byte, _ in inside:
                self.work.verify(lane.handle, buffer, byte)
        self.counts["captures"] += 1
        self.graphs.append(Graph(executable, lane, inside))
        self.counts["most graphs"] = max(self.counts["most graphs"], len(self.graphs))
        executable.launch(lane.handle)

    def replay(self):
        if self.graphs:
            self.counts["replays"] += 1
            graph, lane = self.pick(self.graphs), self.pick(self.lanes)
            graph.executable.launch(lane.handle)
            if graph.survivors:
                self.work.wait(graph.lane.handle, lane.handle)

    def destroy_graph(self):
        """Its launches may still be queued. Its survivors become ordinary blocks, with the stamps that it gave them."""
        if self.graphs:
            graph = self.take(self.graphs)
            graph.executable.destroy()
            self.small.blocks += graph.survivors

    EVENTS = weighted(
        {
            slow_down: 30,
            synchronize: 20,
            burst: 20,
            replace_stream: 2,
            trim: 1,
            capture: 8,
            replay: 16,
            destroy_graph: 3,
        }
    )

    def check(self):
        """Holds the pool's account against the crowd's. It waits for no stream."""
        self.count("checks")
        stats = require_sound(self.pool, self.limit)
        lists = [group.blocks for group in self.groups] + [graph.survivors for graph in self.graphs]
        spans = sorted((buffer.ptr, buffer.nbytes) for buffer, _, _ in itertools.chain.from_iterable(lists))
        require(stats.live_blocks == len(spans), f"{len(spans)} blocks are live: {stats}")
        require(stats.live_bytes == sum(nbytes for _, nbytes in spans), f"the live bytes are wrong: {stats}")
        require(all(a + nbytes <= b for (a, nbytes), (b, _) in itertools.pairwise(spans)), "live blocks overlap")
        self.counts["most blocks"] = max(self.counts["most blocks"], len(spans))

    def flood(self):
        """Brings the long-lived groups to their full numbers, far sooner than steps would."""
        for group in (self.survivors, self.residents):
            group.room = group.most
            while len(group.blocks) < group.room and (block := self.obtain(group, self.pick(self.lanes))):
                group.blocks.append(block)

    def ebb(self):
        self.shrink(self.survivors, 0.5)
        self.shrink(self.residents, 0.85)

    def shrink(self, group, share):
        group.room = int(group.most * share)
        while len(group.blocks) > group.room:
            self.finish(self.take(group.blocks))

    def live_until(self, operations):
        for turn, length in itertools.cycle(((self.flood, 0.3), (self.ebb, 1))):
            turn()
            for _ in range(1 + int(self.random() * length * self.shape.blocks / STEPS_IN_A_ROUND)):
                if self.operations >= operations:
                    break
                for _ in range(STEPS_IN_A_ROUND):
                    self.step()
                self.pick(self.EVENTS)(self)
                gc.freeze()  # each refusal runs the collector, which need not walk the crowd
            self.check()
            if self.operations >= operations:
                return
            if turn == self.ebb:
                require_right_bytes(self.work)

    def disperse(self):
        while self.graphs:
            self.destroy_graph()
        for group in self.groups:
            while group.blocks:
                self.finish(self.take(group.blocks))
        self.lanes.clear()


def stress_crowd(device, shape, operations, seed=0, shrinks_cutoffs=False):
    """Runs at least so many operations, and counts what happened. Raises StressError."""
    crowd = Crowd(device, shape, seed, shrinks_cutoffs)
    try:
        crowd.live_until(operations)
        crowd.disperse()
        require_right_bytes(crowd.work)
        require_all_returned(crowd.pool, crowd.limit)
    except Exception as error:
        raise StressError(f"after {crowd.operations:,} operations: {error}") from error
    finally:
        gc.unfreeze()
    stats = crowd.pool.stats()
    totals = {"operations": crowd.operations, "pages moved": stats.pages_moved}
    return crowd.counts + collections.Counter({**totals, "MiB at the peak": stats.peak_reserved_bytes // MIB})
