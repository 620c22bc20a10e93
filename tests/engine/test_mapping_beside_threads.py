"""Pages are mapped and unmapped without the pool's lock, while other threads go on."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from kernels import Span, kernels_for
from support import MIB

from gpualloc import Pool
from gpualloc.devices import SimulatedDevice

THREADS, KEPT, MOST_PAGES = 6, 3, 9


def test_no_page_is_unmapped_between_another_mapping_of_it_and_its_access(device):
    """The driver would then refuse every later mapping of that page."""
    pool, kernels = Pool(device, limit=THREADS * KEPT * MOST_PAGES * 2 * MIB, slack=0), kernels_for(device)
    if isinstance(device, SimulatedDevice):
        device._call_before_mapping(lambda: time.sleep(1e-4))

    def serve(seed):
        sizes, stream, blocks = random.Random(seed), device.stream(), []
        for _ in range(200):
            del blocks[: -sizes.randint(1, KEPT - 1)]
            blocks.append(pool.allocate(2 * MIB * sizes.randint(1, MOST_PAGES), stream))
            kernels.delay(stream, 0.2)
            kernels.fill(stream, Span(blocks[-1].ptr, 8), seed)
            kernels.verify(stream, Span(blocks[0].ptr, 8), seed)
            if sizes.random() < 0.3:
                stream.synchronize()

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(serve, range(THREADS)))
    assert kernels.mismatches() == 0 and pool.stats().pages_moved > 50
    pool.check()


def test_a_request_waits_for_the_pages_that_another_thread_is_giving_back(make_sim):
    sim, is_unmapping = make_sim("256MiB"), threading.Event()
    idle, needy = Pool(sim), Pool(sim)
    idle.allocate(224 * MIB).free()

    def pause_once():
        if not is_unmapping.is_set():
            is_unmapping.set()
            time.sleep(0.2)

    sim._call_before_mapping(pause_once)
    with ThreadPoolExecutor(1) as thread:
        trim = thread.submit(idle.trim)
        assert is_unmapping.wait(5) and needy.allocate(100 * MIB)
    assert trim.result() == 224 * MIB
