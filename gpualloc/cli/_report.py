"""`gpualloc report`."""

import argparse
import importlib.util
from pathlib import Path

from gpualloc import Pool
from gpualloc.cli._inputs import load_trace, simulated_device
from gpualloc.cli._terminal import print_remark, print_table, progress_bar
from gpualloc.traces._report.wording import notes_on


def main(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("the page is drawn with matplotlib: `pip install matplotlib`, or gpualloc's extra 'report'")
    from gpualloc.traces._report.page import render_page

    output = None if args.output == "-" else Path(args.output)
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise ValueError(f"-o needs the name of a file in a folder that exists, not {args.output!r}")
    trace = load_trace(args)
    if output and output.exists() and output.samefile(trace.name):
        raise ValueError(f"the page would overwrite the trace: give -o another name than {args.output!r}")
    with progress_bar("Replaying") as progress:
        page = render_page(trace, Pool(simulated_device(args, trace), limit=args.limit), progress)
    if output:
        output.write_text(page, encoding="utf-8", errors="replace")
        print_table([("Trace", trace.name), ("Report", args.output)])
    else:
        print(page.encode("ascii", "xmlcharrefreplace").decode(), end="")  # right in any locale
    for note in notes_on(trace):
        print_remark(f"note: {note}")
    return 0
