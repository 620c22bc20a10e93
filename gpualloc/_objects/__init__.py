"""The objects that users hold. `buffer.pyx` is an extension of its own; `_core.pyx` includes the others."""
