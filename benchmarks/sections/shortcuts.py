"""What each of the hit's two shortcuts gains: a pair in a process that has it switched off."""

from argparse import Namespace
from collections.abc import Iterator

from benchmarks.contenders import OURS, SHORTCUTS, without
from benchmarks.results import Figures, Measured, Table
from benchmarks.timing import c_pair, python_pair
from benchmarks.workers import Workers

CONTENDERS = [OURS, *map(without, SHORTCUTS)]
HEADINGS = ["With all", "Without reused buffers", "Without lock ownership"]
MORE_ROUNDS = 4  # a gain of a few percent is lost in the noise of the usual number


def measure(workers: Workers, options: Namespace) -> Measured:
    for case, pair in {"Python": python_pair, "C": c_pair}.items():
        yield case, workers.least({name: (name, pair) for name in CONTENDERS}, MORE_ROUNDS * options.rounds)


def tables(figures: Figures) -> Iterator[Table]:
    note = "ns a pair on the legacy stream, with one shortcut at a time switched off. C uses only the last."
    table = Table("shortcuts", "What the shortcuts gain", "From", dict.fromkeys(HEADINGS, ".1f"), note)
    for case, row in figures.items():
        table.add(case, *(row[name] for name in CONTENDERS))
    for name in SHORTCUTS:
        ratio = figures["Python"][without(name)] / figures["Python"][OURS]
        table.target(f"A pair from Python without `{name}`, over one with it", ratio, "at least", 1.1)
    yield table
