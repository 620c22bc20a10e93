"""Sizes on either side of each width that they pass through."""

import pytest
from support import GIB

from gpualloc import Nursery, OutOfMemoryError, Pool, Stack, scratch
from gpualloc._base.sizes import LARGEST_SIZE, format_size, parse_size


@pytest.mark.parametrize("bits", [15, 30, 31, 32, 33])  # a Python int of one digit, 15 or 30 bits, is read directly
@pytest.mark.parametrize("excess", [-1, 0, 1])
def test_every_allocator_gives_the_whole_size(sim, bits, excess):
    nbytes, pool = 2**bits + excess, Pool(sim)
    assert pool.allocate(nbytes).nbytes == nbytes
    assert scratch(nbytes, pool=pool).nbytes == nbytes
    assert Stack(nbytes, pool).allocate(nbytes).view(nbytes - 1).nbytes == 1
    del pool
    assert Nursery().allocate(nbytes, device=sim).nbytes == nbytes


def test_a_size_past_64_bits_is_not_taken_for_a_small_workspace(sim):
    pool = Pool(sim)
    held = scratch(256, pool=pool)
    for nbytes, error in [(2**63 + 1, OutOfMemoryError), (2**64 + 1, OverflowError), (-(2**64) + 1, ValueError)]:
        with pytest.raises(error):
            scratch(nbytes, pool=pool)
    for offset, nbytes in [(2**64, 1), (0, 2**64 + 1)]:
        with pytest.raises(ValueError, match="outside"):
            held.view(offset, nbytes)


def test_a_nursery_keeps_to_a_limit_past_32_bits(sim):
    nursery = Nursery(limit=4 * GIB + 1)
    nursery.allocate(4 * GIB, device=sim)
    assert nursery.flush() == 4 * GIB


def test_text_is_exact_up_to_the_largest_size():
    assert parse_size(str(LARGEST_SIZE), "limit") == LARGEST_SIZE
    assert parse_size("8191." + "9" * 30 + "PiB", "limit") == LARGEST_SIZE


@pytest.mark.parametrize(
    "value",
    [LARGEST_SIZE + 1, "8192PiB", "9" * 30, "9" * 31, "0." + "1" * 31, "1" * 10**6],
    ids=lambda value: str(value)[:32],
)
def test_a_size_past_the_largest_or_with_too_many_digits_is_refused(value):
    with pytest.raises(ValueError, match="limit must be"):
        parse_size(value, "limit")


def test_a_size_past_the_largest_unit_is_written_in_that_unit():
    assert [format_size(2**bits) for bits in (50, 60, 64)] == ["1.00 PiB", "1024.00 PiB", "16384.00 PiB"]
