"""The results file, which is a list of runs, and the tables that their figures make together."""

import json
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.contenders import BASELINE, OURS
from benchmarks.results import MISSING, Figures, Row, Table, best_of
from benchmarks.sections import ON_A_GPU, RUN_PROGRAMS, SECTIONS, traces, workloads
from benchmarks.targets import TIME

Json = dict[str, Any]
TIMES = ("first", "later", "seconds")  # the figures by which programs are held to the baseline


def row_to_json(row: Mapping[str, float]) -> Json:
    """JSON has no infinity, and a wrong result must not come back as one that was not measured."""
    return {name: None if math.isnan(value) else min(value, sys.float_info.max) for name, value in row.items()}


def read(path: Path) -> list[Json]:
    try:
        return list(json.loads(path.read_text())["runs"])
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {path}: {error}")
    except (KeyError, TypeError):
        sys.exit(f"{path} holds no runs: give a file that `python -m benchmarks --json` wrote")


def write(runs: list[Json], path: Path) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps({"runs": runs}, indent=1, allow_nan=False) + "\n")
    partial.replace(path)


def section_tables(name: str, runs: list[Json]) -> Iterator[Table]:
    """Of the last run of that section. Earlier runs under the same conditions fill in what it did not try."""
    numbers = [number for number, run in enumerate(runs) if run["figures"].get(name)]
    if not numbers:
        return
    conditions, figures, sources = runs[numbers[-1]]["conditions"], Figures(), {}
    for number in (number for number in numbers if runs[number]["conditions"] == conditions):
        for case, row in runs[number]["figures"][name].items():
            for what, value in row.items():
                figures.setdefault(case, Row())[what] = MISSING if value is None else value
                sources[case, what] = number
    for table in SECTIONS[name].tables(figures):
        table.simulated |= conditions["simulated"] and name in ON_A_GPU
        table.runs = sorted(set(sources.values()))
        yield table


def headlines(tables: dict[str, Table]) -> Table:
    """For the README. The best peer is the one with the best median."""
    columns = {f"{who}, {summary}": ".2f" for who in (OURS, "Best peer") for summary in ("median", "worst")}
    table = Table("headlines", "Headlines", "Figure", columns)
    lines = [
        ("trace_memory", "Reserved / live, traces", "", traces.PEERS),
        ("workloads", "Reserved / live, short programs", "Memory: ", workloads.PEERS),
        ("workloads", "Time over the default's, first run", "First run: ", [workloads.TIGHT]),
        ("workloads", "Time over the default's, later run", "Later run: ", [workloads.TIGHT]),
    ]
    for key, line, prefix, peers in lines:
        if key in tables and "Median" in (rows := tables[key].rows):
            rival, _ = best_of(rows["Median"], (prefix + peer for peer in peers))
            cells = (rows[row].get(who, MISSING) for who in (prefix + OURS, rival) for row in ("Median", "Worst"))
            table.add(f"{line} ({rival.removeprefix(prefix)})", *cells)
            table.simulated |= tables[key].simulated
            table.runs = sorted({*table.runs, *tables[key].runs})
    return table


def against_baseline(runs: list[Json]) -> Table:
    """Of the last run that had a baseline: only figures from one run can be compared."""
    note = "Each figure that both builds have, in its section's unit. Less is better, except for the batch found."
    columns = {OURS: ",.4g", BASELINE: ",.4g", "Ratio": ".3f"}
    for number, run in reversed(list(enumerate(runs))):
        table = Table("baseline", "Beside the baseline build", "Figure", columns, note, runs=[number])
        table.simulated = run["conditions"]["simulated"]
        for section, cases in run["figures"].items():
            for case, row in cases.items():
                for what in (name.removeprefix(BASELINE) for name in row if name.startswith(BASELINE)):
                    ours, theirs = row.get(OURS + what), row[BASELINE + what]
                    if theirs and not what.endswith("difference"):
                        line, ours = f"{section}, {case}{what}", MISSING if ours is None else ours
                        table.add(line, ours, theirs, ours / theirs)
                        if section == "pairs" or (section in RUN_PROGRAMS and what.endswith(TIMES)):
                            table.target(line, ours / theirs, "at most", TIME)
        if table.rows:
            break
    return table


def tables_of(runs: list[Json]) -> dict[str, Table]:
    tables = {table.key: table for name in SECTIONS for table in section_tables(name, runs)}
    tables["headlines"] = headlines(tables)
    if runs:
        tables["baseline"] = against_baseline(runs)
    return {key: table for key, table in tables.items() if table.rows}
