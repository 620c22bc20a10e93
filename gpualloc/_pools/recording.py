"""Chooses the file that a pool records to."""

import fcntl
import os
import stat
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from gpualloc._pools.interface import PoolLike

if TYPE_CHECKING:
    from pathlib import Path

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "LOCAL_RANK")
_PACKED_SUFFIXES = (".gz", ".xz", ".bz2")


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def record(pool: PoolLike, path: str | os.PathLike[str], sites: bool, tell: Callable[[str], None] = _warn) -> object:
    """`tell` is given a sentence if the recording goes to another file than the one that was asked for.

    Only `gpualloc run` gives its own. It keeps no Recording, yet its recording must last until the process ends.
    """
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
        if chosen != wanted:
            tell(f"{wanted} is taken, so gpualloc records to {chosen}")
        return pool._record_to(descriptor, chosen, bool(sites), is_held=tell is not _warn)
    except BaseException:
        if is_new:
            chosen.unlink()
        raise
    finally:
        os.close(descriptor)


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
