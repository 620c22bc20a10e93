"""Chooses the file that a pool records to, and sees that the recording ends."""

import atexit
import fcntl
import os
import stat
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from gpualloc._core import Pool

if TYPE_CHECKING:
    from pathlib import Path

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "LOCAL_RANK")
_PACKED_SUFFIXES = (".gz", ".xz", ".bz2")


class Recording:
    """A recording under way, in the file `path`. It ends with `close`, the `with` block or the process."""

    def __init__(self, pool: Pool, path: "Path") -> None:
        self.path = path
        self._pool: Pool | None = pool
        self._process = os.getpid()
        atexit.register(self._close_at_exit)
        # A child that multiprocessing forked leaves without running atexit's functions.
        util = sys.modules.get("multiprocessing.util")
        self._finalizer = util.Finalize(None, self._close_at_exit, exitpriority=-1000) if util else None

    def close(self) -> None:
        """Writes what is buffered and closes the file. Raises OSError if any write failed."""
        pool, self._pool = self._pool, None
        if pool is None or os.getpid() != self._process:
            return
        atexit.unregister(self._close_at_exit)
        if self._finalizer:
            self._finalizer.cancel()
        try:
            pool._stop_recording()
        except OSError as error:
            raise OSError(error.errno, f"the recording is incomplete: {error.strerror}", str(self.path)) from None

    def _close_at_exit(self) -> None:
        try:
            self.close()
        except OSError as error:
            print(f"gpualloc: {error}", file=sys.stderr)

    def __enter__(self) -> "Recording":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<gpualloc recording to {str(self.path)!r}{', closed' if self._pool is None else ''}>"


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def record(pool: Pool, path: str | os.PathLike[str], sites: bool, tell: Callable[[str], None] = _warn) -> Recording:
    """`tell` is given a sentence if the recording goes to another file than the one that was asked for."""
    from pathlib import Path  # slow to import

    template = check_path(path)
    rank = next((os.environ[name] for name in _RANK_VARIABLES if os.environ.get(name, "").isdecimal()), "0")
    name = template.replace("{rank}", rank).replace("{pid}", str(os.getpid()))
    wanted = Path(name.replace("{device}", str(pool.device.ordinal)))
    if wanted.parent != Path(template).parent:  # nobody could have made a folder named after the process
        wanted.parent.mkdir(parents=True, exist_ok=True)
    chosen, number = wanted, 1
    while (descriptor := _claim(chosen, is_new := not os.path.lexists(chosen))) is None:
        number += 1
        chosen = wanted.with_stem(f"{wanted.stem}-{number}")
    try:
        pool._start_recording(descriptor, bool(sites))
    except BaseException:
        if is_new:
            chosen.unlink()
        raise
    recording = Recording(pool, chosen)
    if chosen != wanted:
        tell(f"{wanted} is taken, so gpualloc records to {chosen}")
    return recording


def check_path(path: str | os.PathLike[str]) -> str:
    name = os.fsdecode(path)
    if name.endswith(_PACKED_SUFFIXES):
        raise ValueError(f"a recording is plain text, so it cannot be named {name!r}: pack it afterwards")
    return name


def _claim(path: "Path", is_new: bool) -> int | None:
    """A descriptor to write to, or None if the file holds something or another recording has it."""
    if path.is_file() and path.stat().st_size:
        return None
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | (os.O_EXCL if is_new else 0), 0o666)
    except FileExistsError:
        return None
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):  # a pipe or a terminal has nothing to overwrite
        return descriptor
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_ours = os.fstat(descriptor).st_size == 0
    except OSError as error:  # some cluster file systems have no locks; there, only a new file is safe
        is_ours = is_new and not isinstance(error, BlockingIOError)
    if is_ours:
        return descriptor
    os.close(descriptor)
    return None
