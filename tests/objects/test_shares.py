import pytest
from support import KIB

from gpualloc import Pool


def test_memory_goes_back_with_the_last_share(device):
    pool = Pool(device)
    buffer = pool.allocate(KIB)
    view = buffer.view(100, 500)
    inner = view.view(50)
    assert (inner.ptr - buffer.ptr, inner.nbytes, inner.pool) == (150, 450, pool)
    buffer.free()
    del view
    assert pool.stats().live_bytes == KIB
    inner.free()
    assert pool.stats().live_bytes == 0


def test_a_weak_buffer_locks_only_while_a_share_lives(make_allocator):
    allocator = make_allocator()
    buffer = allocator.allocate(KIB)
    address, weak = buffer.ptr, buffer.view(24).weak()
    locked = weak.lock()
    buffer.free()
    assert (weak.lock().ptr, locked.nbytes) == (address + 24, 1000)
    del locked
    successor = allocator.allocate(KIB)
    assert (successor.ptr, weak.lock()) == (address, None)


@pytest.mark.parametrize(
    ("offset", "nbytes", "error"),
    [
        (-1, 1, ValueError),
        (0, -1, ValueError),
        (11, None, ValueError),
        (5, 6, ValueError),
        (1, 2**64, ValueError),
        (0.0, None, TypeError),
    ],
)
def test_a_view_must_lie_inside(sim, offset, nbytes, error):
    with pytest.raises(error):
        Pool(sim).allocate(10).view(offset, nbytes)
