"""Renders results as the tables of docs/benchmarks.md. Several files are read as one, in the order given."""

import argparse
import math
import textwrap
from collections.abc import Iterable
from pathlib import Path

from benchmarks import report
from benchmarks.report import Json
from benchmarks.results import Table, Target

PAGE = ["workloads", "long_workloads", "server", "batches", "loops"]
PAGE += ["trace_memory", "limits", "trace_time", "pairs", "arrays", "jax", "launch", "sharing"]
PAGE += ["sleep", "trainer", "spill", "homecoming", "parking", "share", "explain"]
ONLY_SUMMED_UP = ["trace_time"]  # on that page


def _grid(lines: list[list[str]]) -> str:
    """Padded, so that it reads as well in a terminal."""
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    padded = [
        [line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in (lines[0], rule, *lines[1:])
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def _number(value: float, spec: str = "") -> str:
    return "-" if math.isnan(value) else format(value, spec or (",.0f" if 1000 <= value < 1e12 else ".4g"))


def render_targets(targets: Iterable[Target]) -> str:
    lines = [["Target", "Wanted", "Measured", "Result"]]
    for target in targets:
        verdict = {True: "met", False: "MISSED", None: "not measured"}[target.met]
        lines.append([target.what, f"{target.relation} {_number(target.bound)}", _number(target.value), verdict])
    return _grid(lines) + "\n"


def render_table(table: Table, source: str = "") -> str:
    lines = [[table.subject, *table.columns]]
    for row, cells in table.rows.items():
        lines.append([row, *(_number(cells[heading], spec) for heading, spec in table.columns.items())])
    title = f"## {table.title}" + (" (simulated device)" if table.simulated else "")
    return "\n\n".join(filter(None, [title, textwrap.fill(f"{table.note} {source}".strip(), 120), _grid(lines)])) + "\n"


def render_run(run: Json) -> str:
    machine = run["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"`{run['command']}` on {machine['card']}; host: {machine['host']}. {versions}.\n"


def render_summary(tables: Iterable[Table]) -> str:
    targets = [target._replace(what=f"{table.key}: {target.what}") for table in tables for target in table.targets]
    missed, met = ([target for target in targets if target.met is verdict] for verdict in (False, True))
    counts = f"{len(met)} met, {len(missed)} missed, {len(targets) - len(met) - len(missed)} not measured.\n"
    return "\n".join(filter(None, ["## Targets\n", counts, missed and render_targets(missed)]))


def render_page(runs: list[Json], tables: list[Table], with_targets: bool) -> str:
    """Lists only the runs that some figure is from, and where there are several, says which under each title."""
    labels = {run: label for label, run in enumerate(sorted({run for table in tables for run in table.runs}), 1)}
    parts = ["".join(f"{label}. {render_run(runs[run])}" for run, label in labels.items())]
    for table in tables:
        source = f"From run {' and '.join(str(labels[run]) for run in table.runs)}." if len(labels) > 1 else ""
        parts.append(render_table(table, source))
        if with_targets and table.targets:
            parts.append(render_targets(table.targets))
    return "\n".join([*parts, *([render_summary(tables)] if with_targets else [])])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.markdown", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--tables", nargs="+", metavar="KEY", help=f"these, or `all`, in place of {', '.join(PAGE)}")
    parser.add_argument("--targets", action="store_true", help="add each table's targets, then those that were missed")
    arguments = parser.parse_args()
    runs = [run for path in arguments.results for run in report.read(path)]
    tables = report.tables_of(runs)
    keys = list(tables) if arguments.tables == ["all"] else arguments.tables or [key for key in PAGE if key in tables]
    if unknown := set(keys) - set(tables):
        parser.error(f"no table {', '.join(sorted(unknown))}: these results have {', '.join(tables)}")
    for table in [tables[key] for key in ONLY_SUMMED_UP if key in keys and not arguments.tables]:
        table.rows = {row: table.rows[row] for row in ("Median", "Worst")}
    print(render_page(runs, [tables[key] for key in keys], arguments.targets), end="")


if __name__ == "__main__":
    main()
