"""Random programs against a plain model: a list of what is live, and the byte that each block should hold."""

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from kernels import Span
from support import BACKINGS, MIB, overlap

from gpualloc import OutOfMemoryError, Pool, Stack

LIMIT, PAGE = 32 * MIB, 2 * MIB
sizes = st.one_of(st.integers(1, 5000), st.integers(MIB - 300, MIB + 300), st.integers(1, 12 * MIB))
picks = st.integers(0, 1000)


def samples(buffer):
    """Both ends, and a little of every page between."""
    count = min(buffer.nbytes, 64)
    offsets = {*range(0, buffer.nbytes - count, PAGE), buffer.nbytes - count}
    return [Span(buffer.ptr + offset, count) for offset in sorted(offsets)]


class PoolMachine(RuleBasedStateMachine):
    def __init__(self, kernels, backing, shrinks_cutoffs):
        super().__init__()
        self.kernels = kernels
        self.pool = Pool(kernels.device, backing=backing, limit=LIMIT)
        if shrinks_cutoffs:
            self.pool._shrink_cutoffs()
        self.stack = Stack(3 * MIB, self.pool)
        self.owned = [kernels.device.stream() for _ in range(3)]
        self.streams = [0, 2, self.owned[0], self.owned[1], self.owned[2].handle]
        self.live = []
        self.stamps = 0

    def pages_touched(self):
        blocks = [block for block in self.pool.snapshot().blocks if block.state == "live"]
        return {page for block in blocks for page in range(block.ptr // PAGE, (block.ptr + block.size - 1) // PAGE + 1)}

    @rule(nbytes=sizes, pick=picks, on_stack=st.booleans())
    def allocate(self, nbytes, pick, on_stack):
        stream = self.streams[pick % len(self.streams)]
        try:
            buffer = (self.stack if on_stack else self.pool).allocate(nbytes, stream)
        except OutOfMemoryError:
            assert self.pool.backing != "paged" or len(self.pages_touched()) + -(-nbytes // PAGE) > LIMIT // PAGE
            return
        assert buffer.ptr % 256 == 0 and buffer.nbytes == nbytes
        assert not any(overlap(buffer, other) for other, _ in self.live)
        self.stamps += 1
        for span in samples(buffer):
            self.kernels.fill(stream, span, self.stamps % 256)
        self.live.append((buffer, self.stamps % 256))

    @precondition(lambda self: self.live)
    @rule(pick=picks, reader=st.one_of(st.none(), st.sampled_from([0, 1])))
    def free(self, pick, reader):
        buffer, stamp = self.live.pop(pick % len(self.live))
        stream = buffer.stream
        if reader is not None:
            self.owned[reader].wait_stream(stream)
            stream = self.owned[reader]
        self.kernels.delay(stream, 0.2)
        for span in samples(buffer):
            self.kernels.verify(stream, span, stamp)
        buffer.free(stream)

    @rule(pick=picks)
    def synchronize(self, pick):
        self.kernels.synchronize(self.streams[pick % len(self.streams)])

    @rule(keep=st.integers(0, LIMIT))
    def trim(self, keep):
        before = self.pool.stats().reserved_bytes
        assert self.pool.trim(keep) == before - self.pool.stats().reserved_bytes

    @invariant()
    def is_sound(self):
        self.pool.check()
        assert self.pool.stats().reserved_bytes <= LIMIT

    def teardown(self):
        while self.live:
            self.free(0, None)
        assert self.kernels.mismatches() == 0
        self.stack.trim()
        self.pool.trim()
        assert self.pool.stats()[:2] == (0, 0)


@pytest.mark.parametrize("backing", BACKINGS)
@pytest.mark.parametrize("shrinks_cutoffs", [False, True], ids=["usual cutoffs", "tiny cutoffs"])
def test_random_programs(kernels, backing, shrinks_cutoffs):
    run_state_machine_as_test(
        lambda: PoolMachine(kernels, backing, shrinks_cutoffs),
        settings=settings(
            max_examples=30,
            stateful_step_count=60,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
