"""Random programs that are right under PyTorch's allocator read the same bytes here.

That allocator reuses a block only on its own stream, after any recorded streams, and its trim waits for the device. A
program below relies on all of it. It is run on a model of those rules and on a pool, with the device far behind.
"""

import random

import pytest
from kernels import Span
from support import KIB, MIB

from gpualloc import Pool

STREAMS, STEPS = 4, 150
SIZES = [512, 4 * KIB, 600 * KIB, 2 * MIB, 3 * MIB, 8 * MIB, 13 * MIB]
MOST_LIVE = 40 * MIB


class PyTorchsRules:
    """The most eager allocator that they allow: it takes every chance to reuse a block. Its memory is never freed."""

    def __init__(self, device):
        self.device, self.source, self.kept, self.free_blocks = device, Pool(device), [], {}

    def allocate(self, nbytes, stream):
        blocks = self.free_blocks.setdefault((stream, nbytes), [])
        for block in blocks:
            if all(other.query() for other in block.readers):
                blocks.remove(block)
                return self.Block(self, block, stream)
        self.kept.append(self.source.allocate(nbytes, stream))
        return self.Block(self, self.kept[-1], stream)

    def trim(self):
        self.device.synchronize()
        self.free_blocks.clear()

    class Block:
        def __init__(self, rules, span, stream):
            self.rules, self.ptr, self.nbytes, self.stream, self.readers = rules, span.ptr, span.nbytes, stream, []

        def record_stream(self, other):
            self.readers.append(other)

        def free(self):
            self.rules.free_blocks.setdefault((self.stream, self.nbytes), []).append(self)


class Program:
    def __init__(self, device, allocator, seed, with_signals):
        self.device, self.allocator, self.random = device, allocator, random.Random(seed)
        self.streams = [device.default_stream] + [device.stream() for _ in range(STREAMS - 1)]
        self.never_allocates = device.stream()
        self.debts = {stream: [] for stream in self.streams}  # readers to wait for, before its next allocation
        self.live, self.seen, self.count = [], {}, 0
        self.steps = [self.make] * 4 + [self.drop, self.hand_over, self.hand_over, self.record, self.stall, self.settle]
        self.steps += [self.receive] * with_signals

    def run(self):
        for _ in range(STEPS):
            self.random.choice(self.steps if self.live else [self.make])()
        self.device.synchronize()
        return self.seen

    def number(self):
        self.count += 1
        return self.count

    def ends_of(self, block):
        return [Span(block.ptr + offset, 4) for offset in (0, block.nbytes // 2, block.nbytes - 4)]

    def make(self, stream=None):
        stream, nbytes = stream or self.random.choice(self.streams), self.random.choice(SIZES)
        while sum(block.nbytes for block, _ in self.live) + nbytes > MOST_LIVE:
            self.drop()
        while self.debts[stream]:
            stream.wait_stream(self.debts[stream].pop())
        block, stamp = self.allocator.allocate(nbytes, stream), self.number().to_bytes(4, "little")

        def write(*views):
            for view in views:
                view[:] = stamp

        stream.launch(write, *self.ends_of(block))
        self.live.append((block, stream))

    def read(self, reader):
        """Takes a live block, and queues a reading of it."""
        (block, own), number = self.live.pop(self.random.randrange(len(self.live))), self.number()
        reader = reader or own
        reader.wait_stream(own)
        if self.random.random() < 0.5:
            reader._delay()
        reader.launch(lambda *views: self.seen.update({number: list(map(bytes, views))}), *self.ends_of(block))
        return block, own

    def drop(self):
        self.read(None)[0].free()

    def hand_over(self):
        """As FSDP2 does with a gradient: no record_stream, but the block's stream will wait before it allocates."""
        reader = self.random.choice([*self.streams, self.never_allocates])
        block, own = self.read(reader)
        block.free()
        self.debts[own].append(reader)

    def record(self):
        reader = self.random.choice([*self.streams, self.never_allocates])
        block, _ = self.read(reader)
        block.record_stream(reader)
        block.free()

    def stall(self):
        self.random.choice(self.streams)._delay()

    def settle(self):
        self.random.choice([self.allocator.trim, *(stream.synchronize for stream in self.streams)])()

    def receive(self):
        """One stream waits for another, which allocates before it signals."""
        (receiver, sender), signal = self.random.sample(self.streams, 2), self.device.signal()
        while self.debts[sender]:
            sender.wait_stream(self.debts[sender].pop())
        self.make(receiver)
        block, _ = self.live.pop()
        nbytes = block.nbytes
        receiver.wait_signal(signal)
        block.free()
        self.allocator.allocate(nbytes, sender).free()
        sender.set_signal(signal)


@pytest.mark.parametrize("limit", [None, 56 * MIB])
@pytest.mark.parametrize("seed", range(16))
def test_a_program_reads_the_same_bytes(make_sim, seed, limit):
    model, device = make_sim(seed=seed), make_sim(seed=seed, _watched=seed % 2 == 0)
    expected = Program(model, PyTorchsRules(model), seed, with_signals=limit is None).run()
    pool = Pool(device, limit=limit, backing="slab" if seed % 8 == 7 and limit is None else "paged")
    if seed % 4 == 3:
        pool._shrink_cutoffs()
    assert Program(device, pool, seed, with_signals=limit is None).run() == expected
    assert len(expected) > STEPS // 5
    assert all(len(set(stamps)) == 1 for stamps in expected.values())
