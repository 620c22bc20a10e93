"""RMM's device memory, and so that of cuDF and the rest of RAPIDS, from the default pools."""

from functools import cache
from typing import Any

import rmm

from gpualloc.integrations._by_address import AddressTable

__all__ = ["install"]

# Asking the driver would initialise it, and fix CUDA_VISIBLE_DEVICES. RMM keeps its own allocator on any further GPU.
_MOST_GPUS = 128


def install() -> None:
    """Hooks RMM on every GPU. It is never too late: buffers that exist already go back to where they came from."""
    for ordinal in range(_MOST_GPUS):
        rmm.mr.set_per_device_resource(ordinal, _resource(ordinal))


@cache  # RMM's C++ side does not keep a resource's callbacks alive
def _resource(ordinal: int) -> Any:
    table = AddressTable(ordinal, like_cuda_malloc=True)  # which is RMM's default

    def allocate(nbytes: int, stream: Any) -> int:
        return table.allocate(nbytes, stream.__cuda_stream__()[1])  # RMM turns a MemoryError into its own

    def deallocate(address: int, nbytes: int, stream: Any) -> None:
        table.free(address, stream.__cuda_stream__()[1])

    return rmm.mr.CallbackMemoryResource(allocate, deallocate)
