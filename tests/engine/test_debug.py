import pytest
from kernels import Span
from support import BACKINGS, KIB, MIB, next_line, pool_of, run_program, span_of

from gpualloc import CorruptionError, OutOfMemoryError, Pool, Stack


@pytest.mark.parametrize("nbytes", [1, 1000, 1024, MIB])
def test_a_one_byte_overrun_names_the_allocating_line(kernels, make_any, nbytes, capfd):
    allocator = make_any(debug=True)
    site = next_line()
    buffer = allocator.allocate(nbytes)
    kernels.fill(0, Span(buffer.ptr, nbytes + 1), 0)
    with pytest.raises(CorruptionError) as caught:
        buffer.free()
    assert str(caught.value) == f"overrun at byte {nbytes} of the {nbytes}-byte block allocated at {site}"
    assert site in capfd.readouterr().err


def test_an_overrun_found_by_del_is_raised_by_check(device, kernels):
    pool = Pool(device, debug=True)
    buffer = pool.allocate(10)
    kernels.fill(0, Span(buffer.ptr, 11), 0)
    del buffer
    with pytest.raises(CorruptionError, match="overrun"):
        pool.check()
    pool.check()


def test_a_write_after_free_names_the_allocating_line(device, kernels, make_any):
    write_after_free(device, kernels, make_any(debug=True))


def test_a_write_after_free_is_found_in_pinned_memory(device, kernels):
    write_after_free(device, kernels, Pool(device, kind="pinned", debug=True))


def write_after_free(device, kernels, allocator):
    site = next_line()
    freed = span_of(allocator.allocate(KIB))
    assert kernels.read(0, freed) == b"\xff" * KIB
    kernels.fill(0, Span(freed.ptr + 77, 1), 0)
    device.synchronize()
    with pytest.raises(CorruptionError) as caught:
        pool_of(allocator).check()
    assert str(caught.value) == f"write after free at byte 77 of the 1024-byte block allocated at {site}"


@pytest.mark.parametrize("backing", BACKINGS)
def test_a_correct_program_is_not_accused_and_still_fits(device, kernels, backing, capfd):
    pool, stream = Pool(device, backing=backing, limit=8 * MIB, debug=True), device.stream()
    for step in range(30):
        with pool.allocate(step * 200_001 + 1, stream) as buffer:
            kernels.fill(stream, buffer, step)
    pool.allocate(pool.largest_allocatable())
    pool.check()
    assert (pool.stats().live_bytes, capfd.readouterr().err) == (0, "")


def test_the_error_gives_the_lines_of_the_largest_blocks(sim):
    pool = Pool(sim, limit=4 * MIB, debug=True)
    site = next_line()
    with Stack(KIB, pool).allocate(3 * MIB), pytest.raises(OutOfMemoryError, match=f"3.00 MiB from {site}"):
        pool.allocate(3 * MIB)


def test_leaks_are_listed_at_exit(device):
    result = run_program(
        "pool = gpualloc.Pool(device, debug=True)\nkept = [pool.allocate(512) for _ in range(2)]\npool.allocate(9)",
        device,
    )
    assert result.stderr == "gpualloc: leaked at exit: 1.00 KiB in 2 blocks allocated at <string>:3\n"
