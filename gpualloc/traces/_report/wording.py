"""What the command line and the report both say about a replay."""

from gpualloc._base.sizes import format_size
from gpualloc.traces._replay.run import Replay
from gpualloc.traces._trace import FailedRequest, Trace


def summary(result: Replay) -> list[tuple[str, str]]:
    live, reserved = result.peak_live_bytes, result.peak_reserved_bytes
    return [
        ("Operations", f"{result.operations:,}" + ("" if result.fits else " (then one did not fit)")),
        ("Peak live", format_size(live)),
        ("Peak reserved", format_size(reserved) + (f" ({reserved / live:.3f} times live)" if live else "")),
        ("Pages moved", f"{result.pages_moved:,}"),
    ]


def describe_misfit(trace: Trace, result: Replay, limit: int | None, card_bytes: int) -> str:
    assert result.failed_line is not None and result.failed_bytes is not None
    if limit is not None and limit < card_bytes:
        room = f"under a limit of {format_size(limit)}"
    else:
        room = f"on a card of {format_size(card_bytes)}"
    return (
        f"{trace._place(result.failed_line)}: a request for {format_size(result.failed_bytes)} does not fit {room}; "
        f"the whole trace peaks at {format_size(trace.peak_live_bytes)} live"
    )


def describe_failed_request(trace: Trace, request: FailedRequest) -> str:
    return (
        f"{trace._place(request.line)}: the trace ends in a failed request for {format_size(request.nbytes)}, "
        f"made with {format_size(request.live_bytes)} live"
    )


def as_rows(text: str) -> str:
    """Beside Python's line numbers, a line of the log is called a row."""
    return "row" + text.removeprefix("line") if text.startswith("line ") else text


def as_sentence(text: str) -> str:
    text = as_rows(text)
    return f"{text[0].upper()}{text[1:]}."
