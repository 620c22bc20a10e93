"""cuBLAS and cuFFT allocate outside every pool. These checks fill the card."""

import gc

import cupy
import harness
import pytest
from cupy.cuda import cublas, cufft
from harness import MIB

import gpualloc

gpualloc.install("cupy")
GIB = 1024 * MIB


def cache_all_it_may(pool):
    arrays = []
    for nbytes in (GIB, 16 * MIB):
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            while True:
                arrays.append(cupy.empty(nbytes, "u1"))
    del arrays
    gc.collect()
    assert pool.stats().live_bytes == 0
    assert pool.stats().reserved_bytes >= 0.9 * gpualloc.mem_info(0).total


def use_cublas_and_cufft():
    cublas.destroy(cublas.create())
    signal = cupy.ones(4099, "c8")
    spectrum = cupy.empty_like(signal)
    cufft.Plan1d(signal.size, cufft.CUFFT_C2C, 1).fft(signal, spectrum, cufft.CUFFT_FORWARD)
    assert spectrum.get()[0] == pytest.approx(signal.size, rel=1e-3)


@pytest.fixture
def pool():
    with harness.fresh_default_pool(limit=None) as pool:
        yield pool
    pool.trim()


def test_headroom_is_left_free(pool):
    pool.headroom = GIB
    cache_all_it_may(pool)
    assert gpualloc.mem_info(0).free >= GIB - 16 * MIB
    use_cublas_and_cufft()


@pytest.mark.parametrize("remedy", ["headroom", "trim", "free_all_blocks"])
def test_a_full_card_can_be_given_back(pool, remedy):
    pool.headroom = 0
    cache_all_it_may(pool)
    assert gpualloc.mem_info(0).free < 128 * MIB
    if remedy == "headroom":
        pool.headroom = GIB
    elif remedy == "trim":
        pool.trim()
    else:
        cupy.get_default_memory_pool().free_all_blocks()
    assert gpualloc.mem_info(0).free >= GIB - 16 * MIB
    use_cublas_and_cufft()
