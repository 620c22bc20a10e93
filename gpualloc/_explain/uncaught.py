"""Prints an explanation after the traceback of an out-of-memory error that nobody caught.

The hooks are set when a request is first refused. By then a program has set its own, which they wrap, and a notebook's
shell exists. Until an error gets that far, nothing is examined.
"""

import re
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpualloc._explain import holders
from gpualloc._explain.advice import next_step
from gpualloc._explain.explanation import gather
from gpualloc._explain.wording import describe, printable

# Each library has its own class, and some only a RuntimeError. All say it in their name or their text.
_SIGNS = r"(?i)out.?of.?memory|RESOURCE_EXHAUSTED|ALLOC_FAILED|bad_alloc"
_OF_THE_HOST = "takes none of the card's"  # in a pinned pool's message
_HOLDERS_SHOWN = 6
# Nothing less will do: IPython keeps a traceback under several names, and copies of its frames' variables.
_DROP_TRACEBACK = "This error keeps its functions' variables until another replaces it: run `1/0` to free them.\n"

_card: tuple[int, int] | None = None  # of the latest refusal
_is_capped = False
_printing = threading.local()


def note_refusal(card: tuple[int, int] | None = None, is_capped: bool = False) -> None:
    """`is_capped`: a library's own cap refused, and not the pool."""
    global _card, _is_capped
    _card, _is_capped = card, is_capped
    _wrap(sys, "excepthook", lambda _kind, error, _traceback: error)
    _wrap(threading, "excepthook", lambda arguments: arguments.exc_value)
    if (shell := _shell()) is not None:
        # Its events come too late: showing this error drops the last one, which may be what held the memory.
        _wrap(shell, "showtraceback", lambda *_, **__: sys.exc_info()[1])
    if (process := sys.modules.get("multiprocessing.process")) is not None and process.parent_process() is not None:
        _wrap(traceback, "print_exc", _error_that_ends_worker)


def _error_that_ends_worker(*_: object, **__: object) -> BaseException | None:
    """A multiprocessing worker calls no hook: that module catches its error, and prints it."""
    _kind, error, trace = sys.exc_info()
    return error if trace and trace.tb_frame.f_globals.get("__name__") == "multiprocessing.process" else None


def _shell() -> object:
    find = getattr(sys.modules.get("IPython.core.getipython"), "get_ipython", None)
    return find and find()


def _wrap(owner: object, name: str, error_in: Callable[..., BaseException | None]) -> None:
    hook = getattr(owner, name, None)
    if hook is not None and type(hook) is not _Hook:
        setattr(owner, name, _Hook(hook, error_in))


class _Hook:
    """To a program that looks at its own hook again, this equals it and has its attributes."""

    __slots__ = ("__wrapped__", "_error_in")
    __wrapped__: Callable[..., object]
    _error_in: Callable[..., BaseException | None]

    def __init__(self, show: Callable[..., object], error_in: Callable[..., BaseException | None]) -> None:
        object.__setattr__(self, "__wrapped__", show)
        object.__setattr__(self, "_error_in", error_in)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __call__(self, *arguments: Any, **options: Any) -> object:
        if getattr(_printing, "is_on", False):  # a hook that we wrapped leads back to an earlier one of ours
            return self.__wrapped__(*arguments, **options)
        _printing.is_on, text = True, ""
        try:
            text = _explanation_of(self._error_in(*arguments, **options))
            return self.__wrapped__(*arguments, **options)
        finally:
            _printing.is_on = False
            if text:
                with suppress(Exception):  # standard error may be closed, or None
                    sys.stderr.write(text)
                    sys.stderr.flush()


def _is_out_of_memory(error: BaseException) -> bool:
    text = type(error).__name__
    with suppress(Exception):
        text += f" {error}"
    return bool(re.search(_SIGNS, text)) and _OF_THE_HOST not in text


def _explanation_of(error: BaseException | None) -> str:
    if isinstance(error, (KeyboardInterrupt, SystemExit)):  # any error behind these was caught
        return ""
    try:
        if not any(map(_is_out_of_memory, holders.errors_behind(error))):
            return ""
        facts = gather(_card or holders.choose_card(None), error)
        if facts["device"] is None:
            return ""
        in_notebook = _shell() is not None
        step = printable(next_step(facts, _is_capped, in_notebook))
        return f"gpualloc: {describe(facts, _HOLDERS_SHOWN)}\nNext: {step}\n" + _DROP_TRACEBACK * in_notebook
    except (Exception, KeyboardInterrupt) as failure:  # the program's own error matters more
        return f"gpualloc cannot say what holds the memory: {type(failure).__name__}\n"
