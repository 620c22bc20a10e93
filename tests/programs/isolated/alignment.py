"""The alignment that each library's blocks are seen to have, by kind of memory and size."""

import math
import random

KIB, MIB = 1 << 10, 1 << 20
SIZES = {"small": (1, 4 * KIB), "medium": (4 * KIB, MIB), "large": (2 * MIB, 6 * MIB)}
# Textures need 512 bytes and direct I/O a page. More than that is an accident of how the driver lays out its memory.
MOST_NEEDED = {"device": 512, "pinned": 4 * KIB}


def alignments(address_of, **allocators):
    """Sizes of every class are live together, so that none is aligned only because its neighbours are."""
    sizes, found = random.Random(0), {}
    for kind, allocate in allocators.items():
        blocks = [(name, allocate(sizes.randrange(*bounds))) for _ in range(24) for name, bounds in SIZES.items()]
        for wanted in SIZES:
            addresses = [address_of[kind](block) for name, block in blocks if name == wanted]
            found[f"{kind}, {wanted}"] = math.gcd(MOST_NEEDED[kind], *addresses)
    return found


def of_torch():
    import torch

    return alignments(
        dict.fromkeys(MOST_NEEDED, torch.Tensor.data_ptr),
        device=lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, device="cuda"),
        pinned=lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, pin_memory=True),
    )


def of_cupy():
    import cupy

    return alignments(
        {"device": lambda array: array.data.ptr, "pinned": lambda memory: memory.ptr},
        device=lambda nbytes: cupy.empty(nbytes, "u1"),
        pinned=cupy.cuda.alloc_pinned_memory,
    )


def of_numba():
    from numba import cuda

    return alignments(
        {"device": lambda array: array.__cuda_array_interface__["data"][0], "pinned": lambda array: array.ctypes.data},
        device=lambda nbytes: cuda.device_array(nbytes, "u1"),
        pinned=lambda nbytes: cuda.pinned_array(nbytes, "u1"),
    )
