"""One module a section.

Each has `CONTENDERS`, whom it asks; `measure(workers, options)`, which yields a row of figures at a time; and
`tables(figures)`, which needs nothing but those rows, and so can be given those of several runs.
"""

import importlib

ON_THE_HOST = ("limits", "leaks", "history", "imports", "logs")  # the first two overlap the peers' imports
ON_A_GPU = ("pairs", "arrays", "shortcuts", "threads", "scaling", "copies", "bulk", "traces", "loops", "workloads")
ON_A_GPU += ("batches", "elastic")  # the latter last, since it needs the whole card, and every worker has then ended
RUN_PROGRAMS = ("loops", "workloads", "batches")
NEVER_SIMULATED = ("arrays", "copies", "elastic", *RUN_PROGRAMS)
SECTIONS = {name: importlib.import_module(f"{__name__}.{name}") for name in (*ON_THE_HOST, *ON_A_GPU)}
