"""Importing this completes the package: it binds the names that the lower layers, and old pickles, look up late."""

import sys

from gpualloc._base import errors, methods, stats
from gpualloc._memory import lending, transfers
from gpualloc._objects import array, dtypes
from gpualloc._pools import defaults, recording, snapshot

methods.as_array = array.array_over
methods.copy_from = transfers.copy_from
methods.copy_to = transfers.copy_to
methods.export = lending.export
methods.pool_or_default = defaults.pool_or_default
methods.record = recording.record
methods.settle_loans = lending.settle
methods.snapshot = snapshot.take

# A pickle names the module of its class, and these lay at the top of the package in version 0.1.
sys.modules["gpualloc._dtypes"] = dtypes
sys.modules["gpualloc._errors"] = errors
sys.modules["gpualloc._snapshot"] = snapshot
sys.modules["gpualloc._stats"] = stats
