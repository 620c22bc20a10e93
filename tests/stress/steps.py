"""The quick things that a thread does with blocks, side by side with the other threads."""

import collections
import random
import sys

from capsule import GA_OUT_OF_MEMORY, c_api
from kernels import Span
from support import KIB, MIB

from gpualloc import OutOfMemoryError
from stress.blocks import Block, CBuffer
from stress.lanes import LEGACY, PER_THREAD, AttachedLane, BorrowedLane, HeldLane, Lane
from stress.shared import QUOTA
from stress.verdicts import require

MOST_BLOCKS = 48
COMMON_SIZES = (1, 256, 257, 4 * KIB, 5000, 64 * KIB)


def gil_is_on():
    return not hasattr(sys, "_is_gil_enabled") or sys._is_gil_enabled()


def weighted(weights):
    return [choice for choice, weight in weights.items() for _ in range(weight)]


class Stepper:
    def __init__(self, run, number, seed):
        self.run, self.work, self.number = run, run.work, number
        self.random = random.Random(f"{seed}/{number}")
        self.counts = collections.Counter()
        self.operations = 0
        self.blocks, self.temporaries, self.graphs = [], [], []
        self.live_bytes = 0
        self.refused = None  # the size of a request that failed since the last round
        self.fixed_lanes = [
            Lane(LEGACY, LEGACY),
            Lane(PER_THREAD, PER_THREAD),
            Lane(run.common_stream, run.common_stream.handle),
        ]
        self.own_lanes = [self.new_lane() for _ in range(3)]
        self.lane = self.own_lanes[0]

    def pick(self, choices):
        return choices[int(self.random.random() * len(choices))]

    def chance(self, probability):
        return self.random.random() < probability

    def count(self, name):
        self.counts[name] += 1
        self.operations += 1

    def new_lane(self):
        return self.pick((HeldLane, HeldLane, BorrowedLane, AttachedLane))(self.run, blocking=self.chance(0.2))

    def any_lane(self):
        return self.pick(self.own_lanes if self.chance(0.7) else self.fixed_lanes)

    def any_size(self):
        draw = self.random.random()
        if draw < 0.5:
            return self.pick(COMMON_SIZES)
        return int(2 ** self.random.uniform(4, 20) if draw < 0.94 else MIB * self.random.uniform(1, 10))

    # Blocks

    def obtain(self, nbytes, lane, on_stack=False):
        """A block that has no stamp yet, or None if the pool is full."""
        run = self.run
        if lane.is_raw and self.chance(0.4):
            self.count("C allocations")
            buffer = CBuffer(run, nbytes, lane.handle, on_stack)
            if buffer.status == GA_OUT_OF_MEMORY:
                return self.note_refusal(nbytes)
            c_api.check(buffer.status)
        else:
            self.count("stack allocations" if on_stack else "allocations")
            try:
                buffer = (run.stack if on_stack else run.pool).allocate(nbytes, lane.name)
            except OutOfMemoryError:
                return self.note_refusal(nbytes)
        require(buffer.ptr and buffer.ptr % 256 == 0, "a block is null or misaligned")
        return Block(buffer, Span(buffer.ptr, nbytes), 1 + int(self.random.random() * 255), [lane])

    def note_refusal(self, nbytes):
        self.counts["refusals"] += 1
        self.refused = nbytes

    def stamp(self, block):
        self.work.fill(block.lanes[0].handle, block.span, block.byte)

    def stamp_fresh(self, block):
        if self.run.is_pinned:  # the host may touch it at once
            self.work.fill_from_host(block.span, block.byte)
        else:
            self.stamp(block)

    def verify(self, block):
        self.work.verify(block.lanes[0].handle, block.span, block.byte)

    def free(self, block, may_forget=True):
        self.count("frees")
        if type(block.buffer) is CBuffer or not may_forget or self.chance(0.5):
            block.buffer.free()
        block.buffer = None

    def finish(self, block):
        self.verify(block)
        self.free(block)

    def keep(self, block):
        self.blocks.append(block)
        self.live_bytes += block.span.nbytes

    def take(self):
        block = self.blocks.pop(int(self.random.random() * len(self.blocks)))
        self.live_bytes -= block.span.nbytes
        return block

    # Steps, which run while the worker passes the gate

    def allocate(self):
        nbytes = self.any_size()
        while self.blocks and (self.live_bytes + nbytes > QUOTA or len(self.blocks) >= MOST_BLOCKS):
            self.finish(self.take())
        if block := self.obtain(nbytes, self.lane):
            self.stamp_fresh(block)
            self.keep(block)

    def release(self):
        if self.blocks:
            self.finish(self.take())

    def push(self):
        if len(self.temporaries) < 6 and (block := self.obtain(self.any_size() // 4 + 1, self.lane, on_stack=True)):
            self.stamp_fresh(block)
            self.temporaries.append(block)

    def pop(self):
        if self.temporaries:
            self.finish(self.temporaries.pop(-1 if self.chance(0.8) else 0))

    def use_on_another_stream(self):
        blocks = self.temporaries if self.chance(0.2) else self.blocks
        if not blocks:
            return
        block, lane = self.pick(blocks), self.any_lane()
        if type(block.buffer) is CBuffer and not lane.is_raw:  # nothing would keep it alive
            return
        self.count("recorded uses")
        block.buffer.record_stream(lane.name)
        block.lanes.append(lane)
        self.work.wait(lane.handle, block.lanes[0].handle)
        self.work.verify(lane.handle, block.span, block.byte)

    def narrow_to_a_view(self):
        """The view is then the only share, and must keep the whole block."""
        if self.blocks and type((block := self.pick(self.blocks)).buffer) is not CBuffer:
            self.count("views")
            block.buffer = block.buffer.view(int(self.random.random() * block.buffer.nbytes)).weak().lock()

    def post(self):
        """Leaves a block for another thread to free, or a second share of it, so that either may be the last."""
        if not self.blocks or len(self.run.mailbox) > 16:
            return
        block = self.take()
        if type(block.buffer) is not CBuffer and self.chance(0.3):
            self.count("views")
            self.run.mailbox.append(Block(block.buffer.view(), block.span, block.byte, block.lanes))
            self.finish(block)
        else:
            self.verify(block)
            self.run.mailbox.append(block)

    def collect(self):
        try:
            block = self.run.mailbox.popleft()
        except IndexError:
            return
        self.counts["handed over"] += 1
        self.free(block, may_forget=gil_is_on())  # without it, another thread's object is destroyed late

    def switch_stream(self):
        self.lane = self.any_lane()

    def slow_down(self):
        self.work.delay(self.lane.handle, ms=0.3)

    STEPS = weighted(
        {
            allocate: 70,
            release: 54,
            push: 20,
            pop: 22,
            use_on_another_stream: 5,
            narrow_to_a_view: 5,
            post: 6,
            collect: 8,
            switch_stream: 16,
            slow_down: 2,
        }
    )

    def take_steps(self, count):
        for _ in range(count):
            self.pick(self.STEPS)(self)
