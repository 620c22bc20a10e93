"""A page that moves is at several addresses for a while, and any thread may be the one to unmap the old ones."""

import random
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
            blocks = [*blocks[-sizes.randint(1, KEPT - 1) :], pool.allocate(2 * MIB * sizes.randint(1, MOST_PAGES), stream)]
            kernels.delay(stream, 0.2)
            kernels.fill(stream, Span(blocks[-1].ptr, 8), seed)
            kernels.verify(stream, Span(blocks[0].ptr, 8), seed)
            if sizes.random() < 0.3:
                stream.synchronize()

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(serve, range(THREADS)))
    assert kernels.mismatches() == 0 and pool.stats().pages_moved > 50
    pool.check()
