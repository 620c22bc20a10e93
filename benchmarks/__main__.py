"""Measures gpualloc and each installed peer in one run, and prints every figure beside its target."""

import argparse
import importlib
import json
import shlex
import sys
import time
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks import machine, markdown
from benchmarks.contenders import CONTENDERS
from benchmarks.programs import PROGRAMS
from benchmarks.steps import TRACE_NAMES
from benchmarks.workers import Workers

# The first two begin with untimed work on the simulated device, which overlaps the peers' imports.
NAMES = ("leaks", "traces", "python", "c", "threads", "scaling", "pinned", "frameworks", "imports", "logs", "workloads")
SECTIONS: dict[str, ModuleType] = {name: importlib.import_module(f"benchmarks.sections.{name}") for name in NAMES}
NEED_A_GPU = ("frameworks", "workloads")
ROUNDS = 25  # on a shared host one round can take twice as long as the next, and the best of a few is often a slow one


def parse_options() -> argparse.Namespace:
    listing = "\n".join(f"  {name:<12}{(module.__doc__ or '').splitlines()[0]}" for name, module in SECTIONS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"sections:\n{listing}\n\nThe exit status is 1 if something failed; a missed target is only reported.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="default: all")
    parser.add_argument("--skip", nargs="+", choices=NAMES, default=[], metavar="SECTION", help="leave these out")
    parser.add_argument("--json", type=Path, metavar="PATH", help="write the results here, after every table")
    parser.add_argument("--simulate", action="store_true", help="gpualloc alone, on the simulated device")
    parser.add_argument("--quick", action="store_true", help="one round and small sizes, to see that it all runs")
    families = sorted({recipe.family for recipe in CONTENDERS.values()})
    for flag, choices in {"--allocators": families, "--traces": TRACE_NAMES, "--workloads": list(PROGRAMS)}.items():
        parser.add_argument(flag, nargs="+", choices=choices, default=choices, metavar="NAME", help=", ".join(choices))
    parser.add_argument("--repeats", type=int, default=1, metavar="N", help="timed runs of each workload (default: 1)")
    options = parser.parse_args()

    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"no section {unknown[0]!r}: choose from {', '.join(NAMES)}")
    if options.simulate and (impossible := [name for name in options.sections if name in NEED_A_GPU]):
        parser.error(f"{impossible[0]} needs a GPU, and cannot be simulated")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    left_out = {*options.skip, *(NEED_A_GPU if options.simulate else ())}
    options.sections = [name for name in NAMES if name in (options.sections or NAMES) and name not in left_out]
    options.rounds = 1 if options.quick else ROUNDS
    return options


def contenders_of(sections: list[str]) -> list[str]:
    return [contender for section in sections for contender in SECTIONS[section].CONTENDERS]


def save(results: dict[str, Any], path: Path | None) -> None:
    if path:
        partial = path.with_name(f"{path.name}.partial")
        partial.write_text(json.dumps(results, indent=1, allow_nan=False) + "\n")
        partial.replace(path)


def run_section(name: str, workers: Workers, options: argparse.Namespace, results: dict[str, Any]) -> None:
    """A section may yield a table several times as it fills: each is saved, and the last is printed."""
    began, tables = time.monotonic(), {}
    try:
        for table in SECTIONS[name].run(workers, options):
            table.simulated |= options.simulate and bool(SECTIONS[name].CONTENDERS)
            tables[table.key] = results["tables"][table.key] = table.to_json()
            save(results, options.json)
    except Exception as error:
        workers.report(f"section {name}", repr(error), traceback.format_exc())
    results["seconds"][name] = round(time.monotonic() - began, 1)
    save(results, options.json)
    print(*map(markdown.render_table, tables.values()), sep="\n", flush=True)


def main() -> int:
    options = parse_options()
    try:
        described = machine.describe(options.simulate)
    except Exception as error:  # cuda-bindings raises several types when there is no driver
        sys.exit(f"No GPU to measure ({str(error).splitlines()[0]}). --simulate runs gpualloc on the simulated device.")
    command = shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]])
    results: dict[str, Any] = {"command": command, "machine": described, "seconds": {}, "tables": {}, "problems": []}
    try:
        save(results, options.json)
    except OSError as error:
        sys.exit(f"Cannot write {options.json}: {error.strerror}")
    print(markdown.render_machine(results), flush=True)

    workers = Workers(contenders_of(options.sections), options.allocators, options.simulate)
    results["problems"] = workers.problems
    try:
        for done, name in enumerate(options.sections):
            workers.keep_only(contenders_of(options.sections[done:]))
            run_section(name, workers, options, results)
    finally:
        workers.keep_only([])
    print(markdown.render_summary(results), end="")
    return int(any(problem["details"] for problem in workers.problems))


if __name__ == "__main__":
    sys.exit(main())
