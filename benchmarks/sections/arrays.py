"""An empty array in PyTorch and CuPy, on their own allocators and on gpualloc."""

from argparse import Namespace
from collections.abc import Iterator

from benchmarks.contenders import OURS, TORCH, TORCH_ON_OURS
from benchmarks.results import Figures, Measured, Table
from benchmarks.timing import PAIR_BYTES, time_method
from benchmarks.workers import Workers

CALLS = {"torch.empty": (TORCH, TORCH_ON_OURS), "cupy.empty": ("CuPy", "CuPy on gpualloc")}
CONTENDERS = [name for names in CALLS.values() for name in names]


def measure(workers: Workers, options: Namespace) -> Measured:
    for call, names in CALLS.items():  # twice the rounds, since the two differ by little
        yield call, workers.least({name: (name, time_method, "empty") for name in names}, 2 * options.rounds)


def tables(figures: Figures) -> Iterator[Table]:
    note = f"ns to make and drop an array of {PAIR_BYTES} bytes, on the legacy stream."
    table = Table("arrays", "An empty array", "Call", {"Its own allocator": ",.0f", OURS: ",.0f"}, note)
    for call, names in CALLS.items():
        own, ours = (figures[call][name] for name in names)
        table.add(call, own, ours)
    yield table
