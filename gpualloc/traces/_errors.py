"""The error for a trace that cannot be read."""


class TraceError(ValueError):
    """A file is not a trace, is damaged, or is past a limit. The message gives the place and the cause."""


def quote(text: object) -> str:
    """A value from a trace, short and free of control characters, for a message."""
    if isinstance(text, str):
        return repr(text if len(text) <= 60 else text[:57] + "...")
    small = text is None or isinstance(text, float) or (isinstance(text, int) and text.bit_length() < 128)
    return repr(text) if small else f"a value of type {type(text).__name__}"
