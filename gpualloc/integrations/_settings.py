"""What `install` and `gpualloc run` were asked for, and how it reaches child processes."""

import json
import operator
import os
import sys
from typing import NamedTuple

from gpualloc._base.sizes import Size, parse_size
from gpualloc._core import Pool
from gpualloc._pools import defaults
from gpualloc._pools.recording import record

_VARIABLE = "GPUALLOC_SETTINGS"  # also spelt out in _startup/sitecustomize.py
_STARTUP_FOLDER = os.path.join(os.path.dirname(__file__), "_startup")


class Settings(NamedTuple):
    libraries: tuple[str, ...] = ()  # asked for by name
    every_library: bool = False
    limit: int | str | None = None
    headroom: int | str | None = None
    debug: bool = False
    record: str | None = None
    sites: bool = False

    def merged(self, newer: "Settings") -> "Settings":
        """These settings, but for those that `newer` gives."""
        given = {name: value for name, value in newer._asdict().items() if value is not None and value is not False}
        given["libraries"] = tuple(dict.fromkeys(self.libraries + newer.libraries))
        return self._replace(**given)


_current = Settings()


def checked_size(value: Size | None, name: str) -> int | str | None:
    """A valid size as JSON can carry it. Text stays text, since a percentage depends on the card."""
    if value is None:
        return None
    parse_size(value, name, card_bytes=0)
    return value if isinstance(value, str) else operator.index(value)


def current() -> Settings:
    return _current


def apply(given: Settings) -> None:
    """Adds to the settings of this process's default pools, and of its future children."""
    global _current

    def start_recording(pool: Pool) -> None:
        # It ends with the process. A warning could be an error under the program's filters, and fail its allocation.
        record(pool, str(given.record), given.sites, tell=lambda message: print(message, file=sys.stderr))

    on_create = start_recording if given.record else None
    defaults.configure(limit=given.limit, headroom=given.headroom, debug=given.debug, on_create=on_create)
    _current = _current.merged(given)
    export(_current)


def export(settings: Settings) -> None:
    """Makes every Python started from here on run _startup/sitecustomize.py, which installs with these settings."""
    os.environ[_VARIABLE] = json.dumps(settings._asdict())
    path = os.environ.get("PYTHONPATH")
    others = [entry for entry in path.split(os.pathsep) if entry != _STARTUP_FOLDER] if path else []
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP_FOLDER, *others])


def inherited() -> Settings | None:
    """What a parent process exported, if one did."""
    text = os.environ.get(_VARIABLE)
    if not text:
        return None
    try:
        settings = Settings(**json.loads(text))
        return settings._replace(libraries=tuple(settings.libraries))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{_VARIABLE} is for gpualloc to set, and it cannot read {text!r}: unset it") from error
