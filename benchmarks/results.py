"""Figures, and the tables and targets made of them. What was not measured is NaN here, and null in the JSON."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

MISSING = math.nan
RELATIONS = {"at most": operator.le, "at least": operator.ge, "below": operator.lt}

Measured = Iterator[tuple[str, Mapping[str, float]]]  # what a section yields: a case, and its figures by name


class Row(dict[str, float]):
    """The figures of one case, by name."""

    def __missing__(self, name: str) -> float:
        return MISSING


class Figures(dict[str, Row]):
    """A section's rows, by case."""

    def __missing__(self, case: str) -> Row:
        return Row()


def worst(values: Iterable[float]) -> float:
    """Like `median` and `mean`, it is missing if any value is: a failure must not improve a summary."""
    return float(np.max(list(values) or MISSING))


def median(values: Iterable[float]) -> float:
    return float(np.median(list(values) or MISSING))


def mean(values: Iterable[float]) -> float:
    return float(np.mean(list(values) or MISSING))


def least_of(rounds: Iterable[tuple[str, Mapping[str, float]]]) -> dict[str, float]:
    """Each entrant's least figures over its rounds, named "entrant: figure". One missing figure spoils the rest."""
    least: dict[str, float] = {}
    for entrant, figures in rounds:
        for what, value in figures.items():
            name = f"{entrant}: {what}"
            least[name] = float(np.min([value, least.get(name, value)]))
    return least


def best_of(figures: Mapping[str, float], names: Iterable[str]) -> tuple[str, float]:
    """The name with the least figure, among those that have one."""
    measured = [(name, figures[name]) for name in names if not math.isnan(figures.get(name, MISSING))]
    return min(measured, key=operator.itemgetter(1), default=("none measured", MISSING))


class Target(NamedTuple):
    what: str
    value: float
    relation: str
    bound: float

    @property
    def met(self) -> bool | None:
        if math.isnan(self.value) or math.isnan(self.bound):
            return None
        return bool(RELATIONS[self.relation](self.value, self.bound))


@dataclass
class Table:
    key: str  # what --tables calls it
    title: str
    subject: str  # what a row is
    columns: dict[str, str]  # heading: number format
    note: str = ""
    simulated: bool = False
    rows: dict[str, dict[str, float]] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)
    runs: list[int] = field(default_factory=list)  # which of the results file's runs gave its figures

    def add(self, row: str, *values: float) -> None:
        self.rows[row] = dict(zip(self.columns, values, strict=True))

    def column(self, heading: str) -> dict[str, float]:
        return {row: cells[heading] for row, cells in self.rows.items()}

    def summarize(self, rows: Iterable[str]) -> None:
        columns = list(zip(*(self.rows[row].values() for row in rows), strict=True))
        if columns:
            self.add("Median", *map(median, columns))
            self.add("Worst", *map(worst, columns))

    def target(self, what: str, value: float, relation: str, bound: float) -> None:
        self.targets.append(Target(what, value, relation, bound))
