"""GPU programs: library models with random weights and inputs. traces/ holds the allocations of most of them.

Each yields device scalars that depend on what it computed. Together they are its checksum.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from benchmarks.programs import compiled, long, short
from benchmarks.programs.parts import shapes
from benchmarks.results import MISSING

MOST_FIGURES = 4096
CHECK_EVERY = 200  # figures


class Program(NamedTuple):
    figures: Callable[[], Iterator[Any]]
    tolerance: float = MISSING  # by how much two runs' figures may differ, relatively, where that is known beforehand


PROGRAMS = {
    program.figures.__name__: program
    for program in (
        Program(short.gpt2_ragged),
        Program(short.lora_recompute),
        Program(short.llm_decode),
        Program(short.resnet_streams),
        Program(short.serve_streams, 0),
        Program(short.gnn_sampled),
        Program(short.vit_mixed),
        Program(short.cupy_analytics, 1e-5),  # its scan adds in no fixed order
        Program(compiled.graphed_training, 1e-3),
        Program(compiled.static_generate, 0),
        Program(long.survivors_long, 0),
        Program(long.chat_long, 1e-3),  # below one rounding of bfloat16
        Program(long.cupy_long, 1e-5),
        Program(long.features_long, 0),
        Program(long.serve_long, 0),
    )
}


class Run(NamedTuple):
    seconds: float
    checksum: list[float]


def uses_cupy(name: str) -> bool:
    return name.startswith("cupy")


def configure_torch() -> None:
    import torch

    # cuDNN plans its attention anew for every shape, which takes ten times as long as these programs' own work.
    torch.backends.cuda.enable_cudnn_sdp(False)


def run(name: str, seed: int, most_figures: int = MOST_FIGURES, check: Callable[[], None] = lambda: None) -> Run:
    """The figures go into one array made beforehand, so that they neither wait for the GPU nor pin memory."""
    if uses_cupy(name):
        import cupy

        cupy.random.seed(seed)
        checksum, synchronize = cupy.zeros(most_figures), cupy.cuda.Device().synchronize
    else:
        import torch

        torch.manual_seed(seed)
        checksum, synchronize = torch.zeros(most_figures, dtype=torch.float64, device="cuda"), torch.cuda.synchronize
    shapes.seed(seed)
    synchronize()
    began, count = time.perf_counter(), 0
    with contextlib.closing(PROGRAMS[name].figures()) as figures:
        for count, figure in enumerate(itertools.islice(figures, most_figures), 1):
            checksum[count - 1] = figure
            if count % CHECK_EVERY == 0:
                paused = time.perf_counter()
                check()
                began += time.perf_counter() - paused  # only gpualloc has one
        synchronize()  # a program that is cut short frees its weights while other streams may still read them
    seconds = time.perf_counter() - began
    check()
    return Run(seconds, checksum[:count].tolist())
